"""The file of `save_optimizer_states`: safetensors, with an array for each slot of each key."""

from collections import Counter
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from labkit.device import to_host
from labkit.errors import DataError
from labkit.kvstore.update import slots_of
from labkit.optimizer import State
from labkit.record.atomic_files import write_atomically

_VERSION = 1


def write_states(path: Path, states: dict[str, State], pushes: Counter[str]) -> None:
    tensors = {"version": np.array([_VERSION])}
    for key, state in states.items():
        tensors[f"counts/{key}"] = np.array([state.get("t", 0), pushes[key]])
        for slot, values in slots_of(state).items():
            tensors[f"{slot}/{key}"] = to_host(values)
    write_atomically(path, save(tensors))


def read_states(path: Path, content: bytes, sizes: dict[str, int]) -> tuple[dict[str, State], Counter[str]]:
    """Each key's state, and how often a worker had pushed it. The keys must be those of `sizes`."""
    try:
        tensors = load(content)
    except SafetensorError as error:
        raise DataError(f"{path} is not a file of optimizer states: {error}.") from None
    if tensors.pop("version", np.empty(0)).tolist() != [_VERSION]:
        raise DataError(f"{path} is not a file of optimizer states that this version of labkit can read.")
    states: dict[str, State] = {}
    pushes: Counter[str] = Counter()
    for name, array in tensors.items():
        slot, _, key = name.partition("/")
        state = states.setdefault(key, {})
        if slot == "counts":
            state["t"], pushes[key] = array.tolist()
        elif array.size == sizes.get(key, array.size):
            state[slot] = array
        else:
            raise DataError(f"{path} has {array.size} values for key {key}, which holds {sizes[key]}.")
    if states.keys() != sizes.keys():
        raise DataError(f"{path} has the keys {sorted(states)}, but the store has {sorted(sizes)}.")
    return states, pushes
