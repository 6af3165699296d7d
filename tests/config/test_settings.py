import subprocess
import sys
import threading

import pytest
from helpers import VIRTUAL

import labkit

PROFILE = labkit.Profile("resnet18")
LOCK = threading.Lock()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"wokers": 2}, "There is no setting 'wokers'. Did you mean 'workers'"),
        ({"workers": 0}, "workers=0 is not valid"),
        ({"workers": 2.5}, "workers=2.5 is not valid"),
        ({"workers": True}, "workers=True is not valid"),
        ({"workers": 10**5, "batch_size": 1}, "this machine has memory for about"),
        ({"servers": 0}, "servers=0 is not valid for dist_sync"),
        ({"kvstore": "dist_snyc"}, "Did you mean 'dist_sync'"),
        ({"kvstore": labkit.Strategy()}, "must define exchange"),
        ({"model": "mpl"}, "Did you mean 'mlp'"),
        ({"model": 3}, "model=3 should be"),
        ({"dataset": "digitz"}, "Did you mean 'digits'"),
        ({"validation": 1.5}, "validation=1.5 is not valid"),
        ({"lr": -1}, "lr=-1 is not valid"),
        ({"lr": float("nan")}, "lr=nan is not valid"),
        ({"lr": lambda epoch: LOCK}, "cannot be sent to the workers"),
        ({"momentum": 1}, "momentum=1 is not valid"),
        ({"optimizer": "sdg"}, "Did you mean 'sgd'"),
        ({"batch_size": 1000}, "global batch of 2000 .* exceeds the 1438 training samples"),
        ({"batch_size": 8, "global_batch_size": 64}, "give only one"),
        ({"global_batch_size": 1}, "make it at least 2"),
        ({"stragglers": [labkit.Straggler(rank=2, delay=1)]}, "there is no worker 2"),
        ({"stragglers": [labkit.Straggler(rank=1, phase="update", delay=1)]}, "there is no server 1"),
        ({"rank_order": [0, 0]}, "each rank from 0 to 1 once"),
        ({"cluster": 4}, "cluster=4 is not valid"),
        ({"cluster": VIRTUAL.replace(hosts=1)}, "needs 2 hosts"),
        ({"cluster": VIRTUAL, "transport": "tcp"}, "transport is for real clusters"),
        ({"model": PROFILE}, "needs samples_per_second"),
        ({"model": PROFILE, "cluster": VIRTUAL, "epochs": 2}, "limit it with steps="),
        ({"algorithm": "ring"}, "dist_sync makes none"),
        ({"kvstore": "allreduce", "priority": True}, "must start in the same order"),
        ({"kvstore": "local_sgd", "compression": "topk"}, "never a gradient"),
        ({"kvstore": "zero", "compression": "2bit"}, "only fp16 and bf16"),
        ({"kvstore": "allreduce", "algorithm": "ring", "compression": "1bit"}, "cannot be added hop by hop"),
        ({"compression": "2bit", "dtype": "float16"}, "half precision already"),
        ({"compression": "3bit"}, "compression='3bit' is not known"),
        (
            {"compression": {"type": "topk", "ratio": 5}},
            "ratio=5 is not valid: it should be less than or equal to 1",
        ),
        ({"compression": {"type": "2bit", "treshold": 1}}, "Did you mean 'threshold'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_settings_are_refused_before_anything_starts(settings, message, tmp_path, monkeypatch):
    monkeypatch.setenv("LABKIT_RUNS", str(tmp_path))
    with pytest.raises(labkit.ConfigError, match=message):
        labkit.launch(**settings)
    assert list(tmp_path.iterdir()) == []


def test_a_run_shows_both_batch_sizes_and_what_was_left_to_default():
    run = labkit.train(
        kvstore="allreduce", workers=3, servers=2, global_batch_size=100, steps=1, cluster=VIRTUAL
    )
    config = run.config
    assert (config.batch_size, config.global_batch_size, config.servers, config.epochs) == (34, 100, 0, None)
    assert run.steps.samples.tolist() == [34, 33, 33]


def test_importing_labkit_imports_nothing_heavy():
    code = "import sys, labkit; print([*{'numpy', 'pandas', 'distributed', 'matplotlib'} & {*sys.modules}])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_a_plain_run_imports_none_of_the_libraries_that_only_some_runs_need():
    code = """
import sys, labkit
labkit.load(labkit.train(steps=1, cluster=labkit.VirtualCluster()).path)
print([*{"bs4", "distributed", "ijson", "jinja2", "ml_dtypes", "pooch", "torch"} & {*sys.modules}])
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
