import pytest
from matplotlib.colors import to_rgba

import labkit
from labkit.plots.style import PHASES

pytestmark = pytest.mark.untimed


def test_a_servers_row_shows_the_pushes_and_pulls_that_cross_its_link():
    model = labkit.Profile(megabytes=100, layers=1, samples_per_second=320)
    run = labkit.train(model=model, workers=2, steps=3, cluster=labkit.VirtualCluster())
    timeline = next(axes for axes in run.plot().axes if axes.get_title("left") == "Timeline")
    bars = timeline.collections[0]

    def stretches(phase, rows):
        return {
            (corners[:, 0].min(), corners[:, 0].max())
            for path, colour in zip(bars.get_paths(), bars.get_facecolors(), strict=True)
            if tuple(colour) == to_rgba(PHASES[phase]) and int((corners := path.vertices)[:, 1].min()) in rows
        }

    for phase in "push", "pull":
        assert stretches(phase, rows=[2]) == stretches(phase, rows=[0, 1]) != set()
