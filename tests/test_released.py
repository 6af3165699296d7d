"""What programs and notebooks written against earlier releases import."""

import inspect
import json
from importlib import import_module

import pytest
from helpers import VIRTUAL

import labkit


@pytest.mark.parametrize(
    ("module", "name", "method", "shows"),
    [
        ("labkit.kvstore.shard", "Shard", "due", "one push from each distinct worker"),
        ("labkit.kvstore.strategies", "Zero", "exchange", "reduce_scatter"),
        ("labkit.training.passes", "Passes", "backward", "the needless wait"),
        ("labkit.kvstore.policies", "Async", "on_push", "rate"),
        ("labkit.parallel.recompute", "Recomputed", "backward", "forward"),
        ("labkit.nn.transformer.layer", "TransformerLayer", "_half", "combine"),
        ("labkit.kvstore.local_strategies", "DiLoCo", "_outer_step", "momentum"),
    ],
)
def test_students_copies_of_the_notebooks_still_show_what_their_text_describes(module, name, method, shows):
    assert shows in inspect.getsource(getattr(getattr(import_module(module), name), method))


def test_lesson_12_still_finds_gpipe():
    assert "All forward passes" in inspect.getsource(import_module("labkit.parallel.schedules").gpipe)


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


def test_the_scaling_of_the_data_is_where_the_manual_has_always_said():
    run = labkit.train(steps=1, cluster=VIRTUAL)
    data = json.loads((run.path / "run.json").read_text())["facts"]["data"]
    assert (data["shift"], data["scale"]) == (0, 1 / 16)


def test_false_and_none_still_turn_things_off():
    sgd = labkit.optimizer.create("sgd", momentum=False, wd=False, multi_precision=None)
    assert (sgd.momentum, sgd.wd, sgd.multi_precision) == (0, 0, False)
    assert labkit.nn.Dropout(False).rate == 0
