"""PyTorch's operators for communication, all read in one form.

Every collective is one of these in the end, whether the script calls it, or DDP does from C++.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from labkit.pytorch.tensors import dtype_name

# By operator, its phase on the timeline.
OPERATORS = {
    "allreduce_": "allreduce",
    "allreduce_coalesced_": "allreduce",
    "allgather_": "allgather",
    "_allgather_base_": "allgather",
    "allgather_coalesced_": "allgather",
    "allgather_into_tensor_coalesced_": "allgather",
    "reduce_scatter_": "reduce_scatter",
    "_reduce_scatter_base_": "reduce_scatter",
    "reduce_scatter_tensor_coalesced_": "reduce_scatter",
    "alltoall_": "alltoall",
    "alltoall_base_": "alltoall",
    "broadcast_": "broadcast",
    "reduce_": "reduce",
    "gather_": "gather",
    "scatter_": "scatter",
    "barrier": "barrier",
    "monitored_barrier_": "barrier",
    "send": "send",
    "recv_": "recv",
    "recv_any_source_": "recv",
}
_PYTORCHS_NAMES = {"allreduce": "all_reduce", "allgather": "all_gather", "alltoall": "all_to_all"}
_REDUCTIONS = {kind.value: name for name, kind in dist.ReduceOp.RedOpType.__members__.items()}


@dataclass(slots=True)
class Operation:
    name: str
    group: dist.ProcessGroup
    inputs: list[torch.Tensor]
    outputs: list[torch.Tensor]  # the same list, if it works in place
    peer: int  # the root or the other end, counted within the group; -1 for none, or for anyone
    reduction: str  # such as "SUM"; empty if it has none
    is_async: bool
    arguments: dict[str, Any]  # all of the operator's, by name

    @property
    def pytorchs_name(self) -> str:
        return _PYTORCHS_NAMES.get(self.name, self.name)

    @property
    def example(self) -> torch.Tensor:
        return (self.outputs or self.inputs)[0]

    def size(self) -> int:
        """The values in the whole, before it is scattered or after it is gathered."""
        if self.name == "barrier":
            return 0
        tensors = self.outputs if self.name in ("allgather", "scatter") else self.inputs
        parts = self.group.size() if self.name in ("gather", "scatter") else 1
        return parts * sum(tensor.numel() for tensor in tensors)

    def terms(self) -> str:
        """What all of its ranks must agree on."""
        if self.name == "barrier":
            return ""
        values = f"{dtype_name(self.example.dtype)} values"
        terms = [values if self.name == "alltoall" else f"{self.size()} {values}"]
        if self.reduction not in ("", "SUM"):
            terms.append(f"op={self.reduction}")
        if self.peer >= 0:
            role = "src" if self.name in ("broadcast", "scatter", "recv") else "dst"
            terms.append(f"{role}={dist.get_global_rank(self.group, self.peer)}")
        return ", ".join(terms)


def read_operation(name: str, arguments: dict[str, Any]) -> Operation:
    """An operator takes its outputs first, and then its inputs unless it works in place."""
    first, second, *_ = arguments.values()
    outputs = list(_flattened(first))
    in_place = second is arguments["process_group"]
    peers = (arguments[word] for word in ("root_rank", "dst", "src") if word in arguments)
    return Operation(
        name=name,
        group=dist.ProcessGroup.unbox(arguments["process_group"]),
        inputs=outputs if in_place else list(_flattened(second)),
        outputs=outputs,
        peer=next(peers, -1),
        reduction=_REDUCTIONS[arguments["reduce_op"].op()] if "reduce_op" in arguments else "",
        is_async=arguments.get("async_op", "wait_all_ranks" not in arguments),
        arguments=arguments,
    )


def _flattened(tensors: Any) -> Iterator[torch.Tensor]:
    if isinstance(tensors, torch.Tensor):
        yield tensors
    else:
        for each in tensors:
            yield from _flattened(each)
