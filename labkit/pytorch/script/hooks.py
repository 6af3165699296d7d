"""Where PyTorch tells of a script's batches, passes and updates. The arithmetic stays as it is."""

import os
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.eval_frame import skip_code
from torch.amp.grad_scaler import GradScaler
from torch.optim import optimizer as optimizers
from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter

from labkit.pytorch.script.loaders import Loaders, Reading
from labkit.pytorch.script.memory import local_part
from labkit.pytorch.script.samples import first_tensor
from labkit.pytorch.script.steps import Steps
from labkit.pytorch.script.waits import Waits
from labkit.pytorch.script.wrapping import untraced, wrap


class Hooks:
    """Only the outermost of nested calls counts, and only on the main thread of the script's own process."""

    def __init__(self, steps: Steps, waits: Waits):
        self._steps = steps
        self._phases = steps.phases
        self._waits = waits
        self._main_thread = threading.main_thread().ident
        self._is_inside = False  # a loader, a module or a backward pass
        self._updating: torch.optim.Optimizer | None = None
        self._unscaled: torch.Tensor | None = None  # the loss that a scaler was last given
        self._loaders = Loaders()

    def install(self) -> None:
        self._wrap_modules()
        wrap(DataLoader, "__iter__", self._start_epoch)
        wrap(_BaseDataLoaderIter, "__next__", self._load)
        wrap(_BaseDataLoaderIter, "_next_index", self._ask_for_batch)
        wrap(torch.autograd, "backward", self._backward)
        wrap(torch, "save", self._save)
        wrap(GradScaler, "scale", self._scale)
        wrap(GradScaler, "update", self._update_scale)
        wrap(torch.optim.Optimizer, "__init__", self._make_optimizer)
        optimizers.register_optimizer_step_pre_hook(untraced(self._before_update))
        optimizers.register_optimizer_step_post_hook(untraced(self._after_update))
        if hasattr(os, "register_at_fork"):  # as a DataLoader's workers are
            os.register_at_fork(after_in_child=lambda: setattr(self, "_main_thread", None))

    def _is_outermost(self) -> bool:
        return not self._is_inside and threading.get_ident() == self._main_thread

    def _wrap_modules(self) -> None:
        """PyTorch's own hooks for all modules would slow every layer, and split `torch.compile`'s graphs."""
        call = torch.nn.Module.__call__
        is_compiling = torch.compiler.is_compiling
        begin, end = untraced(self._begin_forward), untraced(self._end_forward)

        def __call__(*args: Any, **kwargs: Any) -> Any:
            if is_compiling() or self._is_inside or not begin(args[0], args[1:], kwargs):
                return call(*args, **kwargs)
            try:
                return call(*args, **kwargs)
            finally:
                end()

        skip_code(__call__.__code__)  # so that it is the module that gets compiled, and not this
        torch.nn.Module.__call__ = __call__  # type: ignore[method-assign]

    def _begin_forward(self, module: torch.nn.Module, args: Any, kwargs: Any) -> bool:
        """Whether it counts. A module with no weights, such as a loss or a transform, does not."""
        weight = next(module.parameters(), None) if self._is_outermost() else None
        if weight is None:
            return False
        self._phases.marks.follow(weight.device)
        self._steps.begin_forward(module, first_tensor((args, kwargs)))
        self._is_inside = True
        return True

    def _end_forward(self) -> None:
        self._is_inside = False
        self._steps.end_forward()

    def _start_epoch(self, start: Callable[..., Any], loader: DataLoader[Any]) -> Any:
        epoch = self._loaders.next_epoch(loader)
        if self._is_outermost():
            self._steps.samples.note_epoch(id(loader))
            iterator = self._as_data(start, loader, Reading(id(loader), epoch))
        else:
            iterator = start(loader)
        reading = self._loaders.reading_of(iterator)
        reading.loader, reading.epoch = id(loader), epoch
        return iterator

    def _ask_for_batch(self, next_indices: Callable[..., Any], iterator: Any) -> Any:
        indices = next_indices(iterator)
        self._loaders.note_indices(iterator, indices)
        return indices

    def _load(self, load: Callable[..., Any], iterator: Any) -> Any:
        is_seen = self._is_outermost()
        reading = self._loaders.reading_of(iterator)
        batch = self._as_data(load, iterator, reading) if is_seen else load(iterator)
        size = self._loaders.size_of(iterator, batch)
        if is_seen:
            self._steps.samples.note_batch(reading.loader, size)
        return batch

    def _as_data(self, function: Callable[..., Any], owner: Any, reading: Reading) -> Any:
        outer = self._phases.current
        self._steps.load(reading.loader, reading.epoch)
        self._is_inside = True
        try:
            return function(owner)
        finally:
            self._is_inside = False
            self._phases.enter(outer if self._steps.is_between_passes else "other")

    def _backward(self, backward: Callable[..., None], tensors: Any, *args: Any, **kwargs: Any) -> None:
        if not self._is_outermost():
            return backward(tensors, *args, **kwargs)
        loss, self._unscaled = (first_tensor(tensors) if self._unscaled is None else self._unscaled), None
        if loss is not None:
            self._phases.marks.follow(loss.device)
        is_a_loss = loss is not None and loss.numel() == 1
        self._steps.backward(
            local_part(loss) if loss is not None and is_a_loss else None, in_closure=bool(self._updating)
        )
        self._is_inside = True
        try:
            with self._waits.in_backward():
                return backward(tensors, *args, **kwargs)
        finally:
            self._is_inside = False
            self._phases.enter("update" if self._updating else "other")  # a closure runs within an update

    def _save(self, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if not self._is_outermost():
            return save(*args, **kwargs)
        outer = self._phases.current
        self._phases.enter("checkpoint")
        try:
            return save(*args, **kwargs)
        finally:
            self._phases.enter(outer)

    def _scale(self, scale: Callable[..., Any], scaler: GradScaler, outputs: Any) -> Any:
        loss = first_tensor(outputs)
        self._unscaled = None if loss is None else loss.detach()
        return scale(scaler, outputs)

    def _update_scale(self, update: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        update(*args, **kwargs)
        if self._is_outermost():
            self._steps.updated(None)

    def _make_optimizer(self, make: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._steps.has_optimizer = True
        make(*args, **kwargs)

    def _before_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if self._is_outermost() and self._updating is None:  # one optimizer may step another
            self._updating = optimizer
            self._phases.enter("update")

    def _after_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if optimizer is self._updating:
            self._updating = None
            self._steps.updated(optimizer)
