"""Which collective a slice is, and how many bytes it moves."""

import math
from collections import Counter

from labkit.importers.chrome import Slice, whole_number
from labkit.importers.imported import INT64_END, Transfer

_COLLECTIVES = {
    "allreduce": "allreduce", "reducescatter": "reduce_scatter", "allgather": "allgather",
    "alltoall": "alltoall", "broadcast": "broadcast", "barrier": "barrier", "reduce": "reduce",
    "gather": "gather", "scatter": "scatter", "sendrecv": "sendrecv", "send": "send", "recv": "recv",
}  # fmt: skip
_ITEM_BYTES = {
    "double": 8, "long": 8, "long int": 8, "float": 4, "int": 4, "half": 2, "bfloat16": 2,
    "byte": 1, "char": 1, "unsigned char": 1, "signed char": 1, "bool": 1,
}  # fmt: skip


def transfer_of(piece: Slice) -> Transfer:
    args = piece.args or {}
    name = str(args.get("Collective name") or piece.name).lower().replace("_", "")
    phase = next((phase for word, phase in _COLLECTIVES.items() if word in name), "collective")
    try:
        if "In msg nelems" in args:
            count = whole_number(args["In msg nelems"])
            dtype = args["dtype"]
        else:
            count = math.prod(map(whole_number, args["Input Dims"][0]))
            dtype = args["Input type"][0]
        size = count * _ITEM_BYTES[dtype.lower().removeprefix("c10::")]
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError):  # shapes are optional
        size = -1
    if not 0 <= size < INT64_END:
        size = -1
    return Transfer(piece.start, piece.end, phase, size, launches_kernel=piece.name.startswith("nccl:"))


def number_buckets(transfers: list[Transfer]) -> list[Transfer]:
    seen: Counter[str] = Counter()
    numbered = []
    for transfer in transfers:
        numbered.append(transfer._replace(key=f"bucket {seen[transfer.phase]}"))
        seen[transfer.phase] += 1
    return numbered
