"""The workers as a grid with three named axes. Plain data parallelism is a grid with one."""

from labkit.comm.comm import Comm
from labkit.config.layout import Layout


class Mesh:
    """`mesh["tensor"]` is a `Comm` of the workers that differ from this one only along that axis."""

    def __init__(self, comm: Comm, layout: Layout):
        self.everyone = comm
        self.layout = layout
        self.position = layout.position(comm.rank)
        self.reports_for_replica = layout.reports_for_replica(comm.rank)
        self._axes = {axis: self._group(layout.along(axis, comm.rank), axis) for axis in Layout._fields}

    def __getitem__(self, axis: str) -> Comm:
        return self._axes[axis]

    def replica(self) -> Comm:
        """The workers that together hold one copy of the model."""
        layout = self.layout
        stages = layout.along("pipeline", self.everyone.rank)
        return self.everyone.group(
            [rank for stage in stages for rank in layout.along("tensor", stage)], "replica"
        )

    def _group(self, ranks: list[int], axis: str) -> Comm:
        is_everyone = (
            axis == "data" and len(ranks) == self.everyone.size
        )  # which is the group that servers know
        return self.everyone if is_everyone else self.everyone.group(ranks, axis)
