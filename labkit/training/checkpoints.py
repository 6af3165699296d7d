"""A worker's state as a piece of a checkpoint, and back.

Weights, optimizer state and residuals are saved by parameter name, so they outlive a change of buckets,
servers, workers or store. What else a strategy or compressor keeps makes sense only in the same layout.
Nothing random needs saving: shuffles and dropout follow from the seed and the step.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from labkit.config.plain import to_plain
from labkit.config.settings import Config
from labkit.device import Array, beside, on_gpu, to_host
from labkit.kvstore.store import Store
from labkit.nn.model import Model
from labkit.record.checkpoint import Checkpoint
from labkit.training.buckets import Bucket

_LAYOUT = ("kvstore", "workers", "servers", "placement", "priority", "compression", "bucket_mb", "clip_norm")


def _layout(config: Config) -> list[Any]:
    return [to_plain(getattr(config, name)) for name in (*_LAYOUT, "dtype")]


def capture(
    config: Config, model: Model, store: Store, buckets: Sequence[Bucket]
) -> tuple[dict[str, Any], dict[str, Array]]:
    """Collective, once every exchange is done: this worker's facts and tensors."""
    info: dict[str, Any] = {"layout": _layout(config), "optimizer": config.optimizer, "t": {}, "own": {}}
    tensors: dict[str, Array] = {}
    flats: dict[str, Array] = {}

    def place(kind: str, bucket: Bucket, values: Array) -> None:
        if kind not in flats:
            flats[kind] = np.zeros(model.weights.size, values.dtype)
        flats[kind][bucket.part] = to_host(values)

    keeper = store.local or store.comm.rank == 0  # of the weights and the optimizer's state
    for bucket in buckets:
        state = store.optimizer_state(bucket.key) if keeper or not store.comm.servers else {}
        if keeper:
            place("weights", bucket, bucket.weights)
            info["t"][bucket.key] = state.pop("t", 0)
            for slot, values in state.items():
                place(f"optimizer/{slot}", bucket, values)
        residual, own = store.own_state(bucket.key)
        if residual is not None:
            place("residual", bucket, residual)
        info["own"][bucket.key] = _flatten(own, tensors)
    tensors |= {f"buffers/{name}": to_host(buffer) for name, buffer in model.buffers.items()}
    for kind, flat in flats.items():
        tensors |= {f"{kind}/{name}": values for name, values in model.named(flat).items()}
    return info, tensors


def restore_weights(checkpoint: Checkpoint, model: Model) -> None:
    """Before the store begins. Replicas that differed are averaged."""
    for kind in ("optimizer/master", "weights"):
        if replicas := _flats(checkpoint, model, kind):
            model.weights[...] = beside(model.weights, np.mean(list(replicas.values()), axis=0))
            return


def restore_state(
    checkpoint: Checkpoint, config: Config, model: Model, store: Store, buckets: Sequence[Bucket]
) -> None:
    """Collective, after the store has begun."""
    rank, same_layout = store.comm.rank, checkpoint.info[0]["layout"] == _layout(config)
    source = rank if same_layout and store.local else 0
    info, slots = checkpoint.info[source], {}
    if same_layout:  # exactly as they were: a master copy may round differently, and replicas may differ
        model.weights[...] = beside(model.weights, _flats(checkpoint, model, "weights")[source])
    for slot in {name.partition("/")[0] for name in checkpoint.under(f"{source}/optimizer/")}:
        if config.dtype == "float16" if slot == "master" else config.optimizer == info["optimizer"]:
            replicas = _flats(checkpoint, model, f"optimizer/{slot}")
            slots[slot] = replicas[source] if same_layout else np.mean(list(replicas.values()), axis=0)
    for name, buffer in model.buffers.items():
        saved = [checkpoint.tensors[f"{each}/buffers/{name}"] for each in range(len(checkpoint.info))]
        buffer[...] = beside(
            buffer, np.asarray(saved[rank] if same_layout else np.mean(saved, axis=0), buffer.dtype)
        )
    residuals = _flats(checkpoint, model, "residual")
    if residuals and not same_layout:  # share out what was owed
        residuals = dict.fromkeys(store.pushers, sum(residuals.values()) / len(store.pushers))
    for bucket in buckets:
        updates = info["t"].get(bucket.key, max(info["t"].values()))
        state = {slot: flat[bucket.part] for slot, flat in slots.items()}
        store.restore_optimizer_state(
            bucket.key, state | {"t": updates * (config.optimizer == info["optimizer"])}
        )
        own = (
            _unflatten(checkpoint.info[rank]["own"][bucket.key], checkpoint.under(f"{rank}/"), model.weights)
            if same_layout
            else {}
        )
        store.restore_own_state(
            bucket.key,
            beside(model.weights, residuals[rank][bucket.part]) if rank in residuals else None,
            own,
        )


def _flats(checkpoint: Checkpoint, model: Model, kind: str) -> dict[int, Array]:
    """Each rank's tensors of one kind, laid out like the weights."""
    names = [name for layer in model.layers for name in layer.tensors]
    found: defaultdict[int, list[Array]] = defaultdict(list)
    for rank in range(len(checkpoint.info)):
        if f"{rank}/{kind}/{names[0]}" in checkpoint.tensors:
            found[rank] = [checkpoint.tensors[f"{rank}/{kind}/{name}"].reshape(-1) for name in names]
    return {rank: np.concatenate(parts) for rank, parts in found.items()}


def _flatten(value: Any, tensors: dict[str, Array]) -> Any:
    """Plain data for JSON, with arrays moved to `tensors`. Each container says what kind it was."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if (isinstance(value, np.ndarray | np.generic) or on_gpu(value)) and value.dtype.kind in "biuf":
        tensors[name := f"own/{len(tensors)}"] = to_host(value).copy(order="C")
        return {"scalar" if isinstance(value, np.generic) else "array": name}
    if type(value) in (list, tuple, dict):
        items = value.items() if isinstance(value, dict) else value
        return {type(value).__name__: [_flatten(item, tensors) for item in items]}
    return {"lost": type(value).__name__}  # refusing it here would cost the user the run


def _unflatten(saved: Any, tensors: dict[str, Array], weights: Array) -> Any:
    if not isinstance(saved, dict):
        return saved
    ((kind, content),) = saved.items()
    if kind == "lost":
        raise TypeError(
            f"the state held a {content}; a checkpoint keeps arrays, numbers, text, lists and dicts"
        )
    if kind in ("array", "scalar"):
        return beside(weights, tensors[content].copy()) if kind == "array" else tensors[content][()]
    return {"list": list, "tuple": tuple, "dict": dict}[kind](
        _unflatten(item, tensors, weights) for item in content
    )
