"""A message in the hands of its receiver."""

from typing import Any

from labkit.comm.endpoint import Endpoint, Parcel, name_of
from labkit.device import Array, on_gpu, to_host
from labkit.record.tables import SpanRow


class Message:
    """What `probe` returns. Look at `source` and `meta`, then `read` it, now or later, once.

    Until then the payload may still lie in the sender's memory. That lets a server hold a round's
    pushes at no cost, and add them up in rank order.
    """

    __slots__ = ("_endpoint", "_parcel", "_span", "meta", "source")

    def __init__(self, endpoint: Endpoint, parcel: Parcel, source: int, meta: Any):
        self.source = source
        self.meta = meta
        self._endpoint = endpoint
        self._parcel = parcel
        self._span: tuple[str, int, str, float] | None = None

    @property
    def size(self) -> int:
        return self._parcel.data.size

    @property
    def dtype(self) -> Any:
        return self._parcel.data.dtype

    def read(self, out: Array | None = None, add: bool = False) -> None:
        """Copy the payload into `out`, or add it there. With no `out`, drop it."""
        try:
            if out is not None:
                self._read_into(out, add)
        finally:
            self.__exit__()

    def _read_into(self, out: Array, add: bool) -> None:
        data = self._parcel.data
        if data.size != out.size or data.dtype != out.dtype:
            sender, receiver = (
                name_of(address, self._endpoint.workers)
                for address in (self._parcel.source, self._endpoint.address)
            )
            raise ValueError(
                f"{sender} sent {data.size} {data.dtype} values, "
                f"but {receiver} expected {out.size} {out.dtype} values"
            )
        if self._parcel.pour:
            return self._parcel.pour(out, add)
        if on_gpu(out) != on_gpu(data):
            data = self._endpoint.to_device(data) if on_gpu(out) else to_host(data)
        if out.ndim != 1:
            data = data.reshape(out.shape)
        if add:
            out += data
        else:
            out[...] = data

    def traced(self, phase: str, step: int, key: str) -> "Message":
        """Have this transfer between a worker and a server shown on the worker's row of the timeline."""
        self._span = (phase, step, key, self._endpoint.time())
        return self

    def __enter__(self) -> Array:
        """Borrow the payload, flat and on the host. It must not be changed or kept."""
        data = self._parcel.data
        return to_host(data) if on_gpu(data) else data

    def __exit__(self, *_: object) -> None:
        endpoint, parcel = self._endpoint, self._parcel
        if self._span:
            phase, step, key, opened = self._span
            start, end = parcel.wire or (opened, endpoint.time())
            worker, server = sorted((parcel.source, endpoint.address))
            lane = "send" if worker == parcel.source else "receive"
            details = (parcel.data.nbytes, key, server - endpoint.workers)
            endpoint.recorder.add(SpanRow("worker", worker, lane, step, phase, start, end, *details))
        parcel.release()
