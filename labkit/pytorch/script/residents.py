"""Tensors that are summed again and again, as DDP's buckets are, move into memory that the peers can read.

Otherwise each allreduce copies the tensor there and back.
"""

from weakref import WeakSet

import torch

from labkit.comm.comm import Comm

_SMALLEST = 1 << 20  # bytes


class Residents:
    def __init__(self, comm: Comm):
        self._comm = comm
        self._seen: WeakSet[torch.UntypedStorage] = WeakSet()

    def admit(self, tensor: torch.Tensor) -> None:
        """Only while a collective owns the tensor. All its views move with it."""
        storage = tensor.untyped_storage()
        # One that cannot be resized has moved already, or NumPy knows its address.
        may_move = storage.resizable() and not storage.is_shared() and hasattr(storage, "_swap_data_ptr_")
        if not (may_move and tensor.nbytes == storage.nbytes() >= _SMALLEST):
            return
        if storage not in self._seen:
            self._seen.add(storage)
            return
        shared = torch.from_numpy(self._comm.empty(storage.nbytes(), "uint8")).untyped_storage()
        shared.copy_(storage)
        storage._swap_data_ptr_(shared)  # type: ignore[attr-defined]
