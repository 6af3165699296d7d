"""What the workers of one replica must work out together, before each updates its own part of the model."""

import numpy as np

from labkit.comm.comm import about
from labkit.device import Array, square_norm
from labkit.nn.model import Model, parameter_places
from labkit.parallel.mesh import Mesh
from labkit.parallel.waiting import wait_for
from labkit.record.keys import STAGE


class ReplicaGradients:
    def __init__(self, mesh: Mesh, model: Model):
        self._replica = mesh.replica()
        stages = mesh["pipeline"]
        self._ends = None
        if model.tied is not None:
            self._ends = about(stages.group([0, stages.size - 1], "tied"), model.layers[model.tied].name)

        # Some tensors are on several of the replica's workers. Each is to count only on the first.
        copy = model.layers[model.tied].tensors if model.tied is not None and stages.rank > 0 else {}
        self._counted = [
            place
            for name, _, place in parameter_places(model.layers)
            if name not in copy and (mesh.position.tensor == 0 or name in model.cuts)
        ]

    def sum_tied(self, grads: Array) -> None:
        """The first stage and the last call this with the gradients of the table that both have."""
        assert self._ends
        ends = self._ends
        wait_for(ends, ends.spawn(lambda: ends.allreduce(grads)), STAGE)

    def own_squares(self, grads: Array, start: int) -> float:
        """What these gradients, which lie from `start` on among this worker's, add to the squared norm."""
        parts = (slice(max(part.start - start, 0), max(part.stop - start, 0)) for part in self._counted)
        return sum(square_norm(grads[part]) for part in parts if part.start < min(part.stop, grads.size))

    def total(self, squares: float) -> float:
        """Over the replica's workers."""
        total = np.array([squares], "float64")
        self._replica.allreduce(total)
        return float(total[0])
