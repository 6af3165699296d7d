"""What programs and notebooks written against earlier releases import."""

import inspect
from importlib import import_module

import pytest

import labkit


@pytest.mark.parametrize(
    ("module", "name", "method", "shows"),
    [
        ("labkit.kvstore.shard", "Shard", "due", "len(self.pushers) if self.synchronous"),
        ("labkit.kvstore.strategies", "Zero", "exchange", "reduce_scatter"),
        ("labkit.training.passes", "Passes", "backward", "the needless wait"),
    ],
)
def test_students_copies_of_the_notebooks_still_show_what_their_text_describes(module, name, method, shows):
    assert shows in inspect.getsource(getattr(getattr(import_module(module), name), method))


@pytest.mark.parametrize(
    "place",
    [
        "experiment.bench.bench",
        "experiment.calibrate.calibrate",
        "experiment.check.check",
        "experiment.compare.compare",
        "experiment.launch.launch",
        "experiment.launch.train",
        "experiment.lessons.exercise",
        "experiment.lessons.mystery",
        "experiment.run.Run",
        "experiment.run.load",
        "experiment.spmd.spmd",
        "experiment.sweep.sweep",
        "comm.comm.Comm",
        "config.cluster.VirtualCluster",
        "config.straggler.Straggler",
        "errors.RunError",
        "kvstore.compressors.Compressor",
        "kvstore.strategies.Strategy",
        "nn.profile.Profile",
        "ui.lab.Lab",
    ],
)
def test_a_public_name_is_still_where_it_was_defined(place):
    module, _, name = place.rpartition(".")
    assert getattr(import_module(f"labkit.{module}"), name) is getattr(labkit, name)
