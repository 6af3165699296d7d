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
    operator: str
    group: dist.ProcessGroup
    ranks: tuple[int, ...]  # the group's
    inputs: list[torch.Tensor]
    outputs: list[torch.Tensor]  # the same list, if it works in place
    peer: int  # the root or the other end, counted within the group; -1 for none, or for anyone
    reduction: str  # such as "SUM"; empty if it has none
    arguments: dict[str, Any]  # all of the operator's, by name

    @property
    def name(self) -> str:
        return OPERATORS[self.operator]

    @property
    def pytorchs_name(self) -> str:
        return _PYTORCHS_NAMES.get(self.name, self.name)

    @property
    def has_work(self) -> bool:
        """Whether it returns something to wait for. The one that does not blocks until it is done."""
        return self.operator != "monitored_barrier_"

    @property
    def is_async(self) -> bool:
        return self.arguments.get("async_op", self.has_work)

    @property
    def example(self) -> torch.Tensor:
        return (self.outputs or self.inputs)[0]

    @property
    def size(self) -> int:
        """The values in the whole, before it is scattered or after it is gathered."""
        if self.name == "barrier":
            return 0
        tensors = self.outputs if self.name in ("allgather", "scatter") else self.inputs
        parts = len(self.ranks) if self.name in ("gather", "scatter") else 1
        return parts * sum(map(torch.Tensor.numel, tensors))

    @property
    def nbytes(self) -> int:
        return self.size * self.example.element_size()

    def terms(self) -> str:
        """What all of its ranks must agree on."""
        if self.name == "barrier":
            return ""
        values = f"{dtype_name(self.example.dtype)} values"
        terms = [values if self.name == "alltoall" else f"{self.size} {values}"]
        if self.reduction not in ("", "SUM"):
            terms.append(f"op={self.reduction}")
        if self.peer >= 0:
            role = "src" if self.name in ("broadcast", "scatter", "recv") else "dst"
            terms.append(f"{role}={self.ranks[self.peer]}")
        return ", ".join(terms)

    def result(self, work: dist.Work) -> Any:
        """What the operator returns: some give their outputs too."""
        returns = getattr(torch.ops.c10d, self.operator).default._schema.returns
        outputs = next(iter(self.arguments.values()))
        return (outputs, work.boxed()) if len(returns) == 2 else work.boxed()


def read_operation(operator: str, arguments: dict[str, Any]) -> Operation | None:
    """None for a call that is not to be watched: the compiler's rehearsal, or one in a group made by hand."""
    first, second, *_ = arguments.values()  # the outputs, and then the inputs unless it works in place
    outputs = list(_flattened(first))
    inputs = outputs if second is arguments["process_group"] else list(_flattened(second))
    if not (outputs or inputs) or (outputs or inputs)[0].is_meta:
        return None
    group = dist.ProcessGroup.unbox(arguments["process_group"])
    try:
        ranks = tuple(dist.get_process_group_ranks(group))
    except (KeyError, ValueError):
        return None
    peer = next((arguments[word] for word in ("root_rank", "dst", "src") if word in arguments), -1)
    if peer >= len(ranks):  # PyTorch will say so
        return None
    reduction = _REDUCTIONS[arguments["reduce_op"].op()] if "reduce_op" in arguments else ""
    return Operation(operator, group, ranks, inputs, outputs, peer, reduction, arguments)


def _flattened(tensors: Any) -> Iterator[torch.Tensor]:
    if isinstance(tensors, torch.Tensor):
        yield tensors
    else:
        for each in tensors:
            yield from _flattened(each)
