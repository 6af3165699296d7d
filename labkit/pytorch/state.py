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
        self._changing = set(changing)
        self._norms: dict[str, float] = {}  # of the frozen parameters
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

    def note_frozen(self) -> None:
        """Before code runs that may change them."""
        self._norms = self._norms or self._frozen_norms()

    def notice_changes(self) -> None:
        self._changing |= {
            name for name, norm in self._frozen_norms().items() if norm != self._norms.get(name)
        }

    def set(self, name: str, values: Array) -> None:
        """A buffer or a frozen parameter. A buffer that starts as None gets the type that was saved."""
        prefix = OF_LOSS if name.startswith(OF_LOSS) else ""
        if prefix not in self._work.modules():  # the run is resumed with another loss
            return
        path, _, attribute = name.removeprefix(prefix).rpartition(".")
        owner = self._work.modules()[prefix].get_submodule(path)
        tensor = getattr(owner, attribute, None)
        if isinstance(tensor, torch.Tensor):
            copy_into(tensor, values)
        elif attribute in owner._buffers:
            device = next(self._work.module.parameters()).device
            setattr(owner, attribute, torch.tensor(values, device=device))

    def _frozen_norms(self) -> dict[str, float]:
        frozen = {
            name: each for name, each in self._work.parameters().items() if id(each) not in self._trained
        }
        return {name: each.norm().item() for name, each in frozen.items() if each.is_floating_point()}

    def _buffers(self) -> dict[str, torch.Tensor]:
        """Not those that are registered with `persistent=False`, which are caches."""
        parameters = self._work.parameters().items() if self._changing else ()
        buffers: dict[str, torch.Tensor] = {
            name: each
            for name, each in parameters
            if name in self._changing and id(each) not in self._trained
        }
        for prefix, module in self._work.with_state().items():
            for path, owner in module.named_modules():
                for attribute, buffer in owner.named_buffers(recurse=False):
                    if attribute not in owner._non_persistent_buffers_set:
                        buffers[prefix + f"{path}.{attribute}".removeprefix(".")] = buffer
        return buffers
