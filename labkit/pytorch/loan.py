"""A worker's module while the user's callbacks have it."""

import torch

from labkit.pytorch.modes import Modes, modes_of, restore_modes
from labkit.pytorch.parameters import FlatParameters
from labkit.pytorch.state import ModuleState
from labkit.pytorch.work import Work


class Loan:
    def __init__(
        self, work: Work, trained: dict[str, torch.nn.Parameter], flat: FlatParameters, state: ModuleState
    ):
        self._work = work
        self._trained = trained
        self._flat = flat
        self._state = state
        self._modes: Modes = []  # as they were, while it is lent

    def lend(self) -> torch.nn.Module:
        if not self._modes:
            self._modes = modes_of(self._work.module)
            self._flat.to_module()
            self._flat.from_module()  # so that rounding to a narrower type is not taken for their doing
            self._state.note_frozen()
        return self._work.module

    def take_back(self) -> None:
        module, was_training = self._modes[0]
        if module.training != was_training:  # as for a metric; a part's mode is left as they set it
            restore_modes(self._modes)
        self._modes = []
        self._state.notice_changes()
        self._flat.from_module()
        for name, parameter in self._work.parameters().items():
            if parameter.requires_grad and name not in self._trained:
                raise ValueError(
                    f"a callback has added or unfrozen {name}; what is trained is settled at the start"
                )
