"""A module's `state_dict`, sorted into what is trained, what is frozen, and buffers."""

from collections.abc import Collection, Iterator

import torch

from labkit.device import Array
from labkit.pytorch.tensors import as_array, copy_into
from labkit.pytorch.work import OF_LOSS, Work


class ModuleState:
    """It looks anew each time, as a module may replace a buffer instead of changing it."""

    def __init__(self, work: Work, trained: dict[str, torch.nn.Parameter], changing: Collection[str]):
        """A frozen parameter that is `changing`, such as a moving average of another, counts as a buffer."""
        self._changing = changing
        self._work = work
        self._trained = {id(parameter): name for name, parameter in trained.items()}

    def export(self) -> Iterator[tuple[str, Array]]:
        for name, tensor in self._work.state().items():
            yield name, as_array(tensor)

    def sources(self) -> dict[str, str]:
        """A tied tensor has several names, and is saved under one."""
        saved = {key: f"weights/{name}" for key, name in self._trained.items()}
        saved |= {id(buffer): f"buffers/{name}" for name, buffer in self._buffers().items()}
        state = self._work.state()
        return {name: saved.setdefault(id(tensor), f"frozen/{name}") for name, tensor in state.items()}

    def buffers(self) -> dict[str, Array]:
        return {name: as_array(buffer) for name, buffer in self._buffers().items()}

    def frozen(self) -> dict[str, Array]:
        state = self._work.state()
        names = [name for name, source in self.sources().items() if source == f"frozen/{name}"]
        return {name: as_array(state[name].cpu()) for name in names}

    def set(self, name: str, values: Array) -> None:
        """A buffer or a frozen parameter. A buffer that starts as None gets the type that was saved."""
        path, _, attribute = name.rpartition(".")
        if name.startswith(OF_LOSS):
            return
        owner = self._work.module.get_submodule(path)
        tensor = getattr(owner, attribute, None)
        if isinstance(tensor, torch.Tensor):
            copy_into(tensor, values)
        elif attribute in owner._buffers:
            device = next(self._work.module.parameters()).device
            setattr(owner, attribute, torch.tensor(values, device=device))

    def _buffers(self) -> dict[str, torch.Tensor]:
        """Not those that are registered with `persistent=False`, which are caches."""
        frozen = (each for each in self._work.module.named_parameters() if not each[1].requires_grad)
        buffers: dict[str, torch.Tensor] = {name: each for name, each in frozen if name in self._changing}
        for path, owner in self._work.module.named_modules():
            for attribute, buffer in owner.named_buffers(recurse=False):
                if attribute not in owner._non_persistent_buffers_set:
                    buffers[f"{path}.{attribute}".removeprefix(".")] = buffer
        return buffers
