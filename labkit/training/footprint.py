"""How much memory a worker will need, before any has started.

There is no formula. Each stage's own blocks take one micro-batch of phantoms forward and back, and count what
they hold. The schedule then says how many micro-batches are in flight at once. Under sharding, the buffers
of two passes overlap for a moment, so the true peak can be one layer's weights and gradients higher.
"""

from collections import Counter
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

from labkit.comm.memory import KINDS
from labkit.config.groups import ParallelSettings
from labkit.config.settings import Config
from labkit.device import Array, Phantom
from labkit.kvstore.registry import traits_of
from labkit.nn.block import Block
from labkit.nn.block_model import BlockBlueprint
from labkit.nn.model import Pass
from labkit.nn.tensor_group import TensorGroup
from labkit.parallel.building import blocks_for, stage_of
from labkit.parallel.sharding import ShardedParameters
from labkit.parallel.timetable import actions_of
from labkit.training.setup import count_state, shard

_Bytes = Counter[str]


def footprint(blueprint: BlockBlueprint, config: Config, slots: int) -> dict[str, int]:
    """Bytes by kind, on the fullest worker at its peak. The optimizer has `slots` values for each weight."""
    meter = _Meter()
    settings = ParallelSettings.within(config)
    blocks = blocks_for(blueprint, ((), 0), settings, config.dtype, _Rehearsal(settings), meter.change)
    stages = [_Stage(blocks, number, config, slots, meter) for number in range(config.pipeline_parallel)]
    x = None
    for chunk in range(config.virtual_stages):
        for stage in stages:
            x = stage.rehearse(chunk, x)
    fullest = max((stage.peak() for stage in stages), key=Counter.total)
    return {kind: fullest[kind] for kind in KINDS}


class _Use(NamedTuple):
    """What an action adds to the bytes that are held."""

    at_most: _Bytes
    at_end: _Bytes


class _Meter:
    def __init__(self) -> None:
        self._held: _Bytes = Counter()
        self._most: _Bytes = Counter()

    def change(self, kind: str, nbytes: int) -> None:
        self._held[kind] += nbytes
        if self._held.total() > self._most.total():
            self._most = self._held.copy()

    def take(self) -> _Use:
        """Since the last time."""
        use = _Use(self._most, self._held)
        self._most, self._held = Counter(), Counter()
        return use


class _Stage:
    def __init__(self, blocks: list[Block], number: int, config: Config, slots: int, meter: _Meter):
        settings = ParallelSettings.within(config)
        self._model = stage_of(blocks, number, settings, config.dtype, Phantom, meter.change)
        if traits_of(config.kvstore).shards != "nothing":
            group = _group_that_sends_nothing(config.shard_size or config.replicas)
            shard(self._model, config, group, group, Phantom)
        count_state(self._model, config, slots)
        self._state = meter.take().at_end
        self._meter = meter
        self._samples = config.batch_size
        stages, chunks = settings.pipeline_parallel, settings.virtual_stages
        self._schedule = actions_of(settings.schedule, number, stages, config.accumulate, chunks)
        self._uses: dict[tuple[str, int], _Use] = {}  # by an action's kind and chunk

    def rehearse(self, chunk: int, x: Array) -> Array:
        """Return what the chunk passes on. Its gradient has the same shape."""
        puts_off_weights = any(action.kind == "weights" for action in self._schedule)
        run = Pass(samples=self._samples, chunk=chunk, puts_off_weights=puts_off_weights, activations=x)
        self._model.begin(run)
        self._do("forward", run, lambda: self._model.forward(None, _nothing))
        y = run.activations
        self._do("backward", run, lambda: self._model.backward(_nothing, scale=1.0))
        if puts_off_weights:
            self._do("weights", run, lambda: self._model.backward_of_weights(_nothing))
        return y

    def peak(self) -> _Bytes:
        held = self._state.copy()
        peak = held.copy()
        for action in self._schedule:
            use = self._uses[action.kind, action.chunk]
            if held.total() + use.at_most.total() > peak.total():
                peak = held.copy()
                peak.update(use.at_most)
            held.update(use.at_end)
        return peak

    def _do(self, kind: str, run: Pass, action: Callable[[], Any]) -> None:
        parameters = self._model.parameters
        if isinstance(parameters, ShardedParameters) and kind != "weights":
            parameters.expect(self._model.order_of_use(run.chunk, kind == "forward"))
        action()
        if isinstance(parameters, ShardedParameters):
            parameters.finish_reducing()
        self._uses[kind, run.chunk] = self._meter.take()


def _nothing(layer: int) -> None:
    pass


def _group_that_sends_nothing(size: int) -> Any:
    done = SimpleNamespace(done=True, wait=lambda: None)
    return SimpleNamespace(rank=0, size=size, spawn=lambda function: done)


class _Rehearsal(TensorGroup):
    """The shapes that `TensorParallel` gives."""

    def __init__(self, settings: ParallelSettings):
        self.size = settings.tensor_parallel
        self.splits_sequence = settings.sequence_parallel
        self._shares = self.size if self.splits_sequence else 1

    def gather(self, x: Array) -> Array:
        return Phantom((len(x) * self._shares, x.shape[1]), x.dtype) if self.splits_sequence else x

    def combine(self, partial: Array) -> Array:
        return Phantom((len(partial) // self._shares, partial.shape[1]), partial.dtype)
