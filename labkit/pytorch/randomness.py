"""Random generators: which of them some code draws from, and seeding those anew.

Three are shared by the whole process, and go by name. A dataset may also have some of its own.
"""

import pickle
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from labkit.runtime.job import pack
from labkit.runtime.pickling import CodePickler

Generator = Any  # a name in `SHARED`, or one of `_KINDS`
SHARED = ("torch", "numpy", "random")
_KINDS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_TAKE_A_GENERATOR = {
    *("rand", "randn", "randint", "randperm", "normal", "bernoulli", "multinomial", "poisson"),
    *("uniform_", "normal_", "random_", "bernoulli_", "exponential_", "log_normal_", "geometric_"),
}


def _resolved(generator: Generator) -> Any:
    shared = {"torch": torch.default_generator, "numpy": np.random, "random": random}
    return shared[generator] if isinstance(generator, str) else generator


def _state_of(generator: Generator) -> Any:
    generator = _resolved(generator)
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.get_state() if hasattr(generator, "get_state") else generator.getstate()


def _set_state(generator: Generator, state: Any) -> None:
    generator = _resolved(generator)
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "set_state"):
        generator.set_state(state)
    else:
        generator.setstate(state)


def reseed(generators: Sequence[Generator], entropy: Sequence[int]) -> None:
    """Each gets a seed of its own."""
    if not generators:
        return
    seeds = np.random.SeedSequence(entropy).generate_state(len(generators)).tolist()
    for generator, seed in zip(map(_resolved, generators), seeds, strict=True):
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(seed).state
        elif isinstance(generator, torch.Generator):
            generator.manual_seed(seed)
        else:
            generator.seed(seed)


def torch_generator(device: torch.device) -> Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else "torch"


@contextmanager
def states_kept(generators: Iterable[Generator] = SHARED) -> Iterator[None]:
    states = [(generator, _state_of(generator)) for generator in generators]
    try:
        yield
    finally:
        for generator, state in states:
            _set_state(generator, state)


def drawn_by(function: Callable[[], Any], generators: Sequence[Generator] = SHARED) -> list[Generator]:
    """Call `function`, and return those of the generators that it has moved on."""
    before = [_fingerprint(generator) for generator in generators]
    function()
    return [each for each, was in zip(generators, before, strict=True) if _fingerprint(each) != was]


def _fingerprint(generator: Generator) -> bytes:
    state = _state_of(generator)
    return state.numpy().tobytes() if isinstance(state, torch.Tensor) else pickle.dumps(state)


def generators_in(value: Any) -> list[Generator]:
    """All that would travel to a worker with `value`, however deep they lie."""
    found: list[Generator] = []

    class Finder(CodePickler):
        def reducer_override(self, obj: Any) -> Any:
            if isinstance(obj, _KINDS) and not isinstance(obj, random.SystemRandom):
                found.append(obj)
            if isinstance(obj, (*_KINDS, torch.Tensor, np.ndarray)):  # no need to go through their values
                return int, ()
            return super().reducer_override(obj)

    pack(value, Finder)
    return found


class DrawingFrom(TorchFunctionMode):
    """Meanwhile, this thread's PyTorch calls draw from `generator`, and leave the shared one to dropout."""

    def __init__(self, generator: torch.Generator):
        super().__init__()
        self._generator = generator

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(function, "__name__", "") in _TAKE_A_GENERATOR and kwargs.get("generator") is None:
            kwargs = kwargs | {"generator": self._generator}
        return function(*args, **kwargs)
