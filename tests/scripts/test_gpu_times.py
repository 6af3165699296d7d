"""On a GPU, a script's phases have the device's times."""

from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch")


def test_rows_wait_for_the_device_and_take_its_times(monkeypatch):
    """With events of our own, on a device that runs far behind its host."""
    from labkit.pytorch.script.phases import Phases
    from labkit.pytorch.script.rows import Transfer

    device = SimpleNamespace(queued_until=100.0, now=100.0)

    class Event:
        def __init__(self, enable_timing):
            self.time = None

        def record(self, stream):
            self.time = device.queued_until

        def synchronize(self):
            device.now = self.time

        def query(self):
            return self.time <= device.now

        def elapsed_time(self, other):
            assert other.query()
            return 1e3 * (other.time - self.time)

    replaced = {"Event": Event, "is_current_stream_capturing": lambda: False}
    for name, value in (
        replaced | dict.fromkeys(["synchronize", "current_stream"], lambda gpu: None)
    ).items():
        monkeypatch.setattr(torch.cuda, name, value)
    rows = []
    link = SimpleNamespace(time=lambda: 7.0, post=rows.append, start=SimpleNamespace(rank=0), step=0)
    phases = Phases(link, SimpleNamespace(slowdowns={}))
    phases.marks.follow(torch.device("cuda", 0))

    for phase, seconds in ("forward", 1), ("backward", 2):
        phases.enter(phase)
        device.queued_until += seconds
    computed = phases.marks.now()
    device.queued_until += 4
    transfer = Transfer("allreduce", 8, "", -1, 1, called=computed, waited=computed, ended=phases.marks.now())
    phases.transfers.append(transfer)
    phases.add_wait(computed, [transfer])
    device.queued_until += 0.5
    phases.enter("other")
    phases.cut(0, len(phases.switches), 1)

    phases.write()
    assert rows == []
    device.now = device.queued_until
    phases.write()
    spans = {row.phase: (row.start, row.end) for row in rows if hasattr(row, "phase")}
    expected = {"forward": (7, 8), "backward": (8, 10), "wait": (10, 14), "copy": (14, 14.5)}
    assert spans == expected | {"allreduce": (10, 14)}
