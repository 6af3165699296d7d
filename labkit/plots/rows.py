"""The rows of a timeline whose model is cut. Ranks go stage by stage, and within that replica by replica."""

import math

from labkit.config.layout import Layout
from labkit.record.record import Record


def timeline_layout(record: Record) -> Layout:
    """Of the latest group of workers. labkit does not know the layout of a script, or of another program."""
    info = record.info
    layout = Layout.of_run(info, len(info.hosts.get("worker", ())))
    if info.regroups and layout.replica_size > 1:  # the group may have shrunk
        steps = record.columns("steps")
        latest = steps["rank"][steps["start"] > record.last_regroup]
        if len(latest):
            return layout._replace(data=math.ceil((latest.max() + 1) / layout.replica_size))
    return layout


def worker_label(layout: Layout, rank: int) -> str:
    """It names only the axes along which there is more than one worker.

    >>> worker_label(Layout(pipeline=2, data=2, tensor=2), 5), worker_label(Layout(1, 4, 1), 3)
    ('stage 1, replica 0, tensor 1', 'worker 3')
    """
    if layout.replica_size == 1 or rank >= math.prod(layout):
        return f"worker {rank}"
    return layout.in_words(rank)


def group_sizes(layout: Layout) -> list[int]:
    """The numbers of rows that never straddle a tensor group or a stage.

    >>> group_sizes(Layout(pipeline=2, data=3, tensor=2))
    [1, 2, 2, 6, 6, 12]
    """
    sizes = []
    inner = 1
    for length in reversed(layout):
        sizes += [inner * count for count in range(1, length + 1) if length % count == 0]
        inner *= length
    return sizes
