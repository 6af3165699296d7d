"""What the user has brought, and copies of it.

The parts are always copied together. So a loss that reads the module's weights, or a hook that refers to
its parameter, finds the copy's and not the original's.
"""

import io
import pickle
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn.utils import parametrize

from labkit.runtime.job import pack
from labkit.runtime.pickling import CodePickler

OF_LOSS = "loss:"  # before the name of a parameter that is the loss's, and not the module's
_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


@dataclass
class Work:
    module: torch.nn.Module
    loss: Any = None
    forward: Any = None
    optimizer: Any = None  # what `make_optimizer` takes; None leaves the update to labkit's own rules
    callbacks: Sequence[Callable[[Any], Any]] = ()

    def modules(self) -> dict[str, torch.nn.Module]:
        """By what comes before the names of their tensors. A loss may have parameters too."""
        loss = self.forward if self.loss is None else self.loss
        return {"": self.module} | ({OF_LOSS: loss} if isinstance(loss, torch.nn.Module) else {})

    def with_state(self) -> dict[str, torch.nn.Module]:
        """As `modules`, less a loss of PyTorch's own, whose class weights are only a setting."""
        return {prefix: each for prefix, each in self.modules().items() if not (prefix and is_pytorchs(each))}

    def parameters(self) -> dict[str, torch.nn.Parameter]:
        """A tied one comes once, under its first name."""
        found: dict[int, tuple[str, torch.nn.Parameter]] = {}
        for prefix, module in self.modules().items():
            for name, parameter in module.named_parameters():
                found.setdefault(id(parameter), (prefix + name, parameter))
        return dict(found.values())

    def state(self) -> dict[str, torch.Tensor]:
        """The module's `state_dict`, and after it the loss's."""
        entries: dict[str, Any] = {}
        for prefix, module in self.with_state().items():
            entries |= module.state_dict(prefix=prefix, keep_vars=True)
        return {name: value for name, value in entries.items() if isinstance(value, torch.Tensor)}

    def start_training(self) -> None:
        """Parts that the user has put in eval mode stay so. A module may also override `train` for that."""
        if all(part.training for part in self.module.modules()):
            self.module.train()

    def to(self, *arguments: Any) -> None:
        for module in self.modules().values():
            module.to(*arguments)

    def frozen(self) -> bytes:
        """For the ranks, which need not have the GPU that the user's module is on."""
        buffers = {id(buffer) for module in self.modules().values() for buffer in module.buffers()}
        return pack(self, partial(_Pickler, moves=lambda tensor: id(tensor) in buffers))

    def copy(self) -> "Work":
        """For this process, with every tensor on the CPU."""
        classes: list[type] = []
        content = pack(self, partial(_LocalPickler, classes=classes))
        return _LocalUnpickler(io.BytesIO(content), classes).load()


def is_pytorchs(loss: Any) -> bool:
    return str(getattr(loss, "__module__", "")).startswith("torch")


def uncompiled() -> AbstractContextManager[Any]:
    """Meanwhile, compiled modules run as plain ones. To compile for a few passes would take far longer."""
    if hasattr(torch.compiler, "set_stance"):  # from PyTorch 2.6 on
        return torch.compiler.set_stance("force_eager")
    return nullcontext()


def is_compiled(module: torch.nn.Module) -> bool:
    return any(hasattr(part, "_orig_mod") for part in module.modules())


class _Pickler(CodePickler):
    """It keeps what PyTorch's own pickles drop or refuse. Parameters, and what it `moves`, go to the CPU."""

    def __init__(self, file: io.BytesIO, moves: Callable[[torch.Tensor], bool]):
        super().__init__(file)
        self._moves = moves

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is torch.nn.Parameter:
            hooks = [list((getattr(obj, kind) or {}).values()) for kind in _HOOKS]
            arguments = (obj.data.cpu(), obj.requires_grad)
            return torch.nn.Parameter, arguments, (vars(obj), *hooks), None, None, _set_parameter_state
        if type(obj) is torch.Tensor and not obj.is_cpu and self._moves(obj):
            return obj.cpu().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        if isinstance(obj, torch.nn.Module) and parametrize.is_parametrized(obj):
            return _new, (type(obj),), vars(obj)
        return super().reducer_override(obj)


def _new(kind: type) -> Any:
    return object.__new__(kind)


def _set_parameter_state(parameter: torch.nn.Parameter, state: tuple[Any, ...]) -> None:
    attributes, hooks, later_hooks = state
    vars(parameter).update(attributes)
    for hook in hooks if parameter.requires_grad else ():
        parameter.register_hook(hook)
    for hook in later_hooks if parameter.requires_grad else ():
        parameter.register_post_accumulate_grad_hook(hook)


class _LocalPickler(_Pickler):
    """Classes stay as they are. To unpickle one here would replace the methods of the user's own."""

    def __init__(self, file: io.BytesIO, classes: list[type]):
        super().__init__(file, moves=lambda tensor: True)
        self._classes = classes

    def persistent_id(self, obj: Any) -> int | None:
        if not isinstance(obj, type):
            return None
        self._classes.append(obj)
        return len(self._classes) - 1


class _LocalUnpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, classes: list[type]):
        super().__init__(file)
        self._classes = classes

    def persistent_load(self, position: int) -> type:
        return self._classes[position]
