"""Any `torch.nn.Module` as a labkit model.

Each rank has a copy whose parameters and gradients are views of labkit's flat arrays: NumPy's own memory
on a CPU, and CuPy's through DLPack. PyTorch's hooks say when each layer's gradient is complete.
"""

import contextvars
import copy
import itertools
import math
import weakref
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch.utils.dlpack import from_dlpack

from labkit.device import Allocator, Array, Cost, Shape, namespace, on_gpu
from labkit.errors import ConfigError
from labkit.nn.model import Blueprint, Hook, LayerInfo, Model

_FOR_NUMBERS = ("mse", "l1", "huber", "bce", "binary_cross", "poisson", "kl")  # in the names of such losses


def wants_numbers(loss: Any) -> bool:
    """Whether a loss is known to compare outputs with numbers, even if those happen to be whole."""
    name = getattr(loss, "__name__", type(loss).__name__).lower()
    return str(getattr(loss, "__module__", "")).startswith("torch") and any(
        word in name for word in _FOR_NUMBERS
    )


class TorchBlueprint(Blueprint):
    """`loss(outputs, targets)` gives a batch's mean. The user's module is never touched."""

    def __init__(self, module: torch.nn.Module, loss: Any = None):
        if isinstance(loss, type) or not (loss is None or callable(loss)):
            raise ConfigError("loss should be a function of (outputs, targets), such as torch.nn.MSELoss().")
        self._module = copy.deepcopy(module).cpu().float()
        self._loss = loss or torch.nn.functional.cross_entropy
        self._described: list[LayerInfo] = []
        self._checks_classes = loss is None

    def describe(self, shape: Shape, classes: int) -> list[LayerInfo]:
        try:
            flops, outputs = _trial(self._module, shape)
        except Exception as error:
            raise ConfigError(f"model: it fails on a batch of samples of shape {shape}: {error}") from error
        if self._checks_classes and classes and (len(outputs) != 1 or outputs[0] < classes):
            raise ConfigError(
                f"model: its output has shape {outputs} a sample, and there are {classes} classes."
            )
        trained = [(name, tuple(p.shape)) for name, p in self._module.named_parameters() if p.requires_grad]
        if not trained:
            raise ConfigError("model: it has no parameter that requires a gradient.")
        self._described = []
        for owner, tensors in itertools.groupby(trained, lambda each: each[0].rpartition(".")[0]):
            forward = Cost(flops=flops[owner], kernels=1)
            self._described.append(LayerInfo(owner or "model", dict(tensors), forward, forward + forward))
        return self._described

    def guess_shape(self) -> Shape:
        """A shape of sample that the module takes, from its first weight and the usual sizes of image."""
        weight = next((p for p in self._module.parameters() if p.ndim > 1), torch.empty(0, 0))
        images = [(weight.shape[1], side, side) for side in (224, 32, 28, 8)]
        for shape in images if weight.ndim == 4 else [(weight.shape[1],)]:
            try:
                _trial(self._module, shape)
            except Exception:
                continue
            return shape
        raise ConfigError("Profile cannot tell what this module takes; give input_shape=, without the batch.")

    def build(self, shape: Shape, classes: int, empty: Allocator, dtype: DTypeLike, seed: int) -> Model:
        layers = self._described or self.describe(shape, classes)
        return _TorchModel(copy.deepcopy(self._module), copy.deepcopy(self._loss), layers, empty, dtype)


def _trial(module: torch.nn.Module, shape: Shape) -> tuple[Counter[str], Shape]:
    """Run two samples through. Return each submodule's FLOPs a sample, and the shape of an output."""
    flops: Counter[str] = Counter()

    def count(name: str, layer: Any, inputs: Any, output: Any) -> None:
        weight = getattr(layer, "weight", None)
        if isinstance(weight, torch.Tensor) and weight.ndim and isinstance(output, torch.Tensor):
            flops[name] += output.numel() * math.prod(weight.shape[1:])  # twice this, over two samples

    hooks = [layer.register_forward_hook(partial(count, name)) for name, layer in module.named_modules()]
    modes = {layer: layer.training for layer in module.modules()}
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            return flops, tuple(module.eval()(torch.zeros(2, *shape)).shape[1:])
    finally:
        for hook in hooks:
            hook.remove()
        for layer, training in modes.items():
            layer.training = training


def _tensor(x: Array) -> torch.Tensor:
    return from_dlpack(x) if on_gpu(x) else torch.from_numpy(x)


class _TorchModel(Model):
    def __init__(self, module: Any, loss: Any, layers: list[LayerInfo], empty: Allocator, dtype: DTypeLike):
        super().__init__(layers, empty, dtype)
        self._like = _tensor(self.weights)
        self._module = module.to(self._like)
        self._loss = loss.to(self._like.device) if isinstance(loss, torch.nn.Module) else loss
        parameters, weights, grads = (
            dict(module.named_parameters()),
            self.named(self.weights),
            self.named(self.grads),
        )
        self._places: list[tuple[torch.Tensor, torch.Tensor]] = []  # each parameter, and its view
        # Python's collector cannot see into PyTorch's hooks, so one that held the model would never be freed.
        note_gradient = partial(_TorchModel._note_gradient, weakref.proxy(self))
        for position, layer in enumerate(layers):
            for name in layer.tensors:
                parameter, view = parameters[name], _tensor(weights[name])
                self._places.append((parameter, view))
                parameter.data = view.copy_(parameter.data)
                parameter.grad = _tensor(grads[name])  # autograd adds into it, in place
                parameter.register_post_accumulate_grad_hook(partial(note_gradient, position))
        self._find_buffers()

    def forward(self, batch: tuple[Array, Array], need: Hook) -> float:
        for position in range(len(self.layers)):  # a module may read any weight at any time
            need(position)
        x, targets = map(_tensor, batch)
        seed = int(np.random.SeedSequence(self.entropy).generate_state(1)[0])
        (torch.cuda.manual_seed if on_gpu(self.weights) else torch.default_generator.manual_seed)(seed)
        self._total = self._summed_loss(self._module.train()(x.to(self._like.dtype)), targets)
        self._put_parameters_back()
        self._find_buffers()
        return self._total.item()

    def backward(self, ready: Hook, scale: float) -> None:
        self.grads[...] = 0
        self._missing = [len(layer.tensors) for layer in self.layers]
        late: list[int] = []
        # On a GPU the hooks run on autograd's own thread, which must see the caller's lane.
        context = contextvars.copy_context()
        self._ready: Hook = lambda position: context.run(ready, position)
        if self.on_greenlet:  # which must not be switched out while autograd holds this thread's state
            self._ready = late.append
        if self._total.requires_grad:
            (self._total * scale).backward()
        del self._total
        for position in [*late, *reversed(range(len(self._missing)))]:  # the rest have an unused parameter
            ready(position)

    def predict(self, x: Array) -> Array:
        with torch.no_grad():
            outputs = self._module.eval()(_tensor(x).to(self._like.dtype))
        self._put_parameters_back()
        return self._array(outputs.float())

    def loss_of(self, outputs: Array, targets: Array) -> float:
        return self._summed_loss(_tensor(outputs), _tensor(targets)).item()

    def export(self) -> Iterator[tuple[str, Array]]:
        for name, tensor in self._module.state_dict().items():
            if isinstance(tensor, torch.Tensor):
                yield name, tensor.cpu().numpy()

    def _summed_loss(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        if targets.is_floating_point() and targets.numel() == outputs.numel():
            targets = targets.reshape(outputs.shape)  # (n,) against (n, 1) would broadcast to (n, n)
        loss = self._loss(outputs.float(), targets)
        return loss if getattr(self._loss, "reduction", "mean") == "sum" else loss.mean() * len(targets)

    def _note_gradient(self, position: int, parameter: torch.Tensor) -> None:
        """Layers are reported strictly from the last to the first, as all ranks must send in one order."""
        self._missing[position] -= 1
        while self._missing and self._missing[-1] == 0:
            self._missing.pop()
            self._ready(len(self._missing))

    def _put_parameters_back(self) -> None:
        """A pass may move them out of `weights`, as an RNN's `flatten_parameters` does on a GPU."""
        for parameter, view in self._places:
            if parameter.data_ptr() != view.data_ptr():
                parameter.data = view.copy_(parameter.data)

    def _find_buffers(self) -> None:
        """Again after each pass, as a module may replace a buffer instead of changing it."""
        self.buffers = {name: self._array(tensor) for name, tensor in self._module.named_buffers()}

    def _array(self, tensor: torch.Tensor) -> Array:
        tensor = tensor.detach()
        return namespace(self.weights).from_dlpack(tensor) if on_gpu(self.weights) else tensor.numpy()
