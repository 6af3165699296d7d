"""A rank's part of the weights with which a script ends."""

from typing import Any

import torch

from labkit.pytorch.script.memory import local_part
from labkit.pytorch.script.samples import Samples, unwrapped
from labkit.pytorch.tensors import as_array, dtype_name
from labkit.runtime.script.protocol import Shard

_MOST_BYTES = 1e9  # they travel through Dask's scheduler, and are saved with the run


class NotKept(Exception):
    """Its message says why."""


def own_shards(samples: Samples, trained: list[torch.Tensor], rank: int) -> dict[str, Shard]:
    """By the names that the model has without its wrappers. What every rank holds alike comes from rank 0."""
    model: Any = samples.model
    if model is None:
        return {}
    model = unwrapped(model)
    if samples.sharing.is_pipeline:
        raise NotKept("the model is cut into stages")
    if not {id(weight) for weight in trained} <= {id(weight) for weight in model.parameters()}:
        raise NotKept("the script trains weights that are not all in one module")
    if any(hasattr(module, "_fsdp_wrapped_module") for module in model.modules()):
        raise NotKept("FullyShardedDataParallel has flattened them")

    tensors = _named_tensors(model)
    if samples.sharing.ranks > 1 and not any(hasattr(tensor, "placements") for tensor in tensors.values()):
        raise NotKept("each rank has a part of the model, and nothing says which")
    if sum(tensor.numel() * tensor.element_size() for tensor in tensors.values()) > _MOST_BYTES:
        raise NotKept(f"they take more than {_MOST_BYTES / 1e9:g} GB")
    shards = {name: _shard_of(tensor, rank) for name, tensor in tensors.items()}
    return {name: shard for name, shard in shards.items() if shard}


def _named_tensors(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """As in its `state_dict`, whose hooks might need the process group that the script has destroyed."""
    tensors = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        for name, tensor in own:
            if name not in module._non_persistent_buffers_set:
                tensors[f"{prefix}.{name}".lstrip(".")] = tensor
    return tensors


def _shard_of(tensor: Any, rank: int) -> Shard | None:
    """None if another rank gives it."""
    placements = getattr(tensor, "placements", ())
    cuts = [axis for axis, placement in enumerate(placements) if not placement.is_replicate()]
    if len(cuts) > 1 or any(type(placements[axis]).__name__ != "Shard" for axis in cuts):
        raise NotKept("they are cut along several axes of the mesh")
    if not cuts:
        return Shard(_values_of(tensor), dtype_name(tensor.dtype)) if rank == 0 else None
    (axis,) = cuts
    place = tensor.device_mesh.get_coordinate()[axis]
    parts = tensor.device_mesh.size(axis)
    return Shard(_values_of(tensor), dtype_name(tensor.dtype), placements[axis].dim, place, parts)


def _values_of(tensor: torch.Tensor) -> Any:
    return as_array(local_part(tensor).detach().cpu())
