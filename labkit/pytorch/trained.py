"""Using a run's final weights in PyTorch."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from labkit.device import Array
from labkit.pytorch.datasets import Collate, Indexed
from labkit.pytorch.feeding import readable
from labkit.pytorch.objective import CALLS, Call, Objective, target_key
from labkit.pytorch.recipe import Recipe
from labkit.pytorch.scoring import first_output
from labkit.pytorch.tensors import as_array, restored, to_device
from labkit.pytorch.work import OF_LOSS, Work, uncompiled


def state_dict(weights: dict[str, Array], facts: dict[str, Any]) -> dict[str, torch.Tensor]:
    """`facts` are the record's, which name the tensors that were saved in a wider type."""
    widened = facts.get("widened", {})
    return {
        name: restored(values, getattr(torch, widened.get(name, values.dtype.name)))
        for name, values in weights.items()
        if not name.startswith(OF_LOSS)
    }


def batches_of(samples: Any, collate: Collate | None, size: int) -> Iterator[Any]:
    split = Indexed(readable("X", samples), None, collate)
    rows = np.arange(split.length)
    for start in rows[::size]:
        yield split.batch(rows[start : start + size])


def outputs_of(
    module: torch.nn.Module, weights: dict[str, Array], facts: dict[str, Any], batches: Iterator[Any]
) -> list[Array]:
    """Of a copy of the module, with these weights."""
    work = Work(module).copy()
    work.module.load_state_dict(state_dict(weights, facts))
    work.module.eval()
    objective = Objective(work, Recipe(casts_batch=facts.get("casts_batch", False)))
    outputs = []
    with torch.no_grad(), uncompiled():
        for batch in batches:
            call = _call_for(to_device(batch, torch.device("cpu")), facts.get("call", ""))
            outputs.append(as_array(first_output(objective.outputs_of(call))))
    return outputs


def _call_for(batch: Any, call: str) -> Call:
    """The batch may have its targets, or not."""
    if isinstance(batch, Mapping):
        inputs = {name: value for name, value in batch.items() if name != target_key(batch)}
        if call == "by target key":
            return CALLS[call](inputs)
        return Call((batch,), {}, None) if call == "last is target" else Call((), inputs, None)
    if isinstance(batch, torch.Tensor):
        return Call((batch,), {}, None)
    return CALLS.get(call, CALLS["last is target"])(batch)
