"""One rank's copy of a PyTorch module.

Its parameters and gradients are views of labkit's flat arrays: NumPy's own memory on a CPU, and CuPy's
through DLPack. PyTorch's hooks say when each layer's gradient is complete.
"""

import contextvars
import weakref
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch.utils.dlpack import from_dlpack

from labkit.device import Allocator, Array, namespace, on_gpu
from labkit.nn.model import Hook, LayerInfo, Model


class _Placed(NamedTuple):
    parameter: torch.Tensor
    view: torch.Tensor  # the part of the flat weights where its values belong


class TorchModel(Model):
    def __init__(self, module: Any, loss: Any, layers: list[LayerInfo], empty: Allocator, dtype: DTypeLike):
        super().__init__(layers, empty, dtype)
        flat = _as_tensor(self.weights)
        self._dtype = flat.dtype
        self._module = module.to(flat.device, flat.dtype)
        self._loss = loss.to(flat.device) if isinstance(loss, torch.nn.Module) else loss
        self._placed: list[_Placed] = []
        self._move_parameters_in()
        self._find_buffers()

    def forward(self, batch: tuple[Array, Array], need: Hook) -> float:
        for position in range(len(self.layers)):  # a module may read any weight at any time
            need(position)
        x, targets = batch
        self._seed_dropout()
        self._module.train()
        outputs = self._module(_as_tensor(x).to(self._dtype))
        self._total_loss = self._summed_loss(outputs, _as_tensor(targets))
        self._put_parameters_back()
        self._find_buffers()
        return self._total_loss.item()

    def backward(self, ready: Hook, scale: float) -> None:
        self.grads[...] = 0
        # For each layer that has not been reported yet, how many of its gradients are still to come.
        self._missing = [len(layer.tensors) for layer in self.layers]
        held_back: list[int] = []
        if self.on_greenlet:
            # `ready` may switch to another rank, which is not safe while autograd is using this thread.
            self._ready: Hook = held_back.append
        else:
            # On a GPU the hooks run on autograd's own thread, which must see the caller's lane.
            context = contextvars.copy_context()
            self._ready = lambda position: context.run(ready, position)

        if self._total_loss.requires_grad:
            (self._total_loss * scale).backward()
        del self._total_loss

        for position in held_back:
            ready(position)
        for position in reversed(range(len(self._missing))):  # these waited for a parameter that was unused
            ready(position)

    def predict(self, x: Array) -> Array:
        self._module.eval()
        with torch.no_grad():
            outputs = self._module(_as_tensor(x).to(self._dtype))
        self._put_parameters_back()
        return self._as_array(outputs.float())

    def loss_of(self, outputs: Array, targets: Array) -> float:
        return self._summed_loss(_as_tensor(outputs), _as_tensor(targets)).item()

    def export(self) -> Iterator[tuple[str, Array]]:
        for name, tensor in self._module.state_dict().items():
            if isinstance(tensor, torch.Tensor):
                yield name, tensor.cpu().numpy()

    def export_sources(self) -> dict[str, str]:
        """A tied parameter has several names, and is saved under one."""
        tensors = dict(self._module.named_parameters()) | dict(self._module.named_buffers())
        saved = {id(tensors[name]): source for name, source in super().export_sources().items()}
        return {
            name: saved.get(id(tensor), f"frozen/{name}")
            for name, tensor in self._module.state_dict(keep_vars=True).items()
            if isinstance(tensor, torch.Tensor)
        }

    def frozen(self) -> dict[str, Array]:
        names = [name for name, source in self.export_sources().items() if source.startswith("frozen/")]
        state = self._module.state_dict()
        return {name: state[name].cpu().numpy() for name in names}

    def _move_parameters_in(self) -> None:
        """Copy each parameter into `weights` and point it there, and point its gradient into `grads`."""
        parameters = dict(self._module.named_parameters())
        weights = self.named(self.weights)
        grads = self.named(self.grads)
        # Python's collector cannot see into PyTorch's hooks, so one that held the model would never be freed.
        on_gradient = partial(TorchModel._on_gradient, weakref.proxy(self))
        for position, layer in enumerate(self.layers):
            for name in layer.tensors:
                parameter = parameters[name]
                view = _as_tensor(weights[name])
                parameter.data = view.copy_(parameter.data)
                parameter.grad = _as_tensor(grads[name])  # autograd adds into it, in place
                parameter.register_post_accumulate_grad_hook(partial(on_gradient, position))
                self._placed.append(_Placed(parameter, view))

    def _put_parameters_back(self) -> None:
        """A pass may move them out of `weights`, as an RNN's `flatten_parameters` does on a GPU."""
        for parameter, view in self._placed:
            if parameter.data_ptr() != view.data_ptr():
                parameter.data = view.copy_(parameter.data)

    def _find_buffers(self) -> None:
        """This is needed after each pass too, as a module may replace a buffer instead of changing it."""
        self.buffers = {name: self._as_array(tensor) for name, tensor in self._module.named_buffers()}

    def _on_gradient(self, position: int, parameter: torch.Tensor) -> None:
        """Report layers strictly from the last to the first, since all ranks must send in one order."""
        self._missing[position] -= 1
        while self._missing and self._missing[-1] == 0:
            last = len(self._missing) - 1
            del self._missing[last]
            self._ready(last)

    def _seed_dropout(self) -> None:
        """From `entropy`, so that a resumed run draws the numbers that it would have drawn anyway."""
        seed = int(np.random.SeedSequence(self.entropy).generate_state(1)[0])
        if on_gpu(self.weights):
            torch.cuda.manual_seed(seed)
        else:
            torch.default_generator.manual_seed(seed)

    def _summed_loss(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        if targets.is_floating_point() and targets.numel() == outputs.numel():
            targets = targets.reshape(outputs.shape)  # (n,) against (n, 1) would broadcast to (n, n)
        loss = self._loss(outputs.float(), targets)
        if getattr(self._loss, "reduction", "mean") == "sum":
            return loss
        return loss.mean() * len(targets)

    def _as_array(self, tensor: torch.Tensor) -> Array:
        """The same memory, as NumPy's array or CuPy's."""
        tensor = tensor.detach()
        return namespace(self.weights).from_dlpack(tensor) if on_gpu(self.weights) else tensor.numpy()


def _as_tensor(x: Array) -> torch.Tensor:
    """The same memory, as PyTorch's tensor."""
    return from_dlpack(x) if on_gpu(x) else torch.from_numpy(x)
