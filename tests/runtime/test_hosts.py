"""Three hosts in network namespaces."""

import os
import subprocess
import sys

import pytest
from helpers import assert_clean, distance, more_steps
from hosts import Hosts, can_make_hosts, shell

import labkit

pytestmark = pytest.mark.skipif(not can_make_hosts(), reason="needs Linux, root, iproute2 and nftables")
HOSTS = Hosts(3)


@pytest.fixture(scope="module")
def client():
    with HOSTS.cluster() as cluster:
        yield cluster.client


@pytest.mark.parametrize("kvstore", ["dist_sync", "allreduce", "dist_device_sync"])
def test_three_hosts_give_the_same_weights_as_one(client, kvstore):
    settings = {
        "kvstore": kvstore,
        "workers": 3,
        "servers": 2,
        "steps": 10,
        "model": labkit.nn.mlp(hidden=2000),
    }
    run = labkit.train(cluster=client, **settings)
    assert distance(run, labkit.train(**settings)) <= (1e-6 if kvstore == "dist_device_sync" else 0)
    assert (sorted(set(run.spans.host)), "tcp" in repr(run)) == (HOSTS.ips, True)


@pytest.mark.parametrize("from_whom", ["everyone", "its peers"])
def test_a_host_that_is_cut_off_is_named(client, from_whom):
    run = labkit.launch(cluster=client, kvstore="allreduce", workers=3, timeout=2, max_seconds=100)
    more_steps(run)
    nft = f"ip netns exec {HOSTS.names[1]} nft"
    shell(f"{nft} add table ip cut")
    try:
        for hook in "input", "output":
            shell(f"{nft} add chain ip cut {hook} {{ type filter hook {hook} priority 0 ; }}")
        which = "" if from_whom == "everyone" else f"ip SIDE {{ {HOSTS.ips[0]} , {HOSTS.ips[2]} }}"
        rules = [
            f"add rule ip cut {hook} {which.replace('SIDE', side)} drop"
            for hook, side in (("input", "saddr"), ("output", "daddr"))
        ]
        shell(f"{nft} {' ; '.join(rules)}")
        with pytest.raises(labkit.RunError, match=r"^Rank 1 (has been silent|is cut off)"):
            run.wait(2 + 5)
    finally:
        shell(f"{nft} delete table ip cut")
    assert_clean(client)


def in_small_tmpfs(folder, size):
    """A command prefix under which `folder` is a tiny file system, seen by that command alone."""
    return [
        "unshare",
        "--mount",
        "sh",
        "-c",
        f'mount -t tmpfs -o size={size} tmpfs {folder} && exec "$@"',
        "sh",
    ]


def test_a_tiny_dev_shm_does_not_limit_shared_memory(tmp_path):
    code = "import labkit; print(labkit.train(model='mlp-wide', steps=3, transport='shm'))"
    command = [*in_small_tmpfs("/dev/shm", "512k"), sys.executable, "-c", code]
    assert "finished" in subprocess.check_output(command, cwd=tmp_path, text=True)


def test_a_full_disk_costs_a_warning_and_not_the_run(tmp_path):
    (small := tmp_path / "small").mkdir()
    code = "import labkit; labkit.train(steps=300, cluster=labkit.VirtualCluster()).save('rescued')"
    command = [*in_small_tmpfs(small, "64k"), sys.executable, "-c", code]
    done = subprocess.run(
        command, cwd=tmp_path, env=os.environ | {"LABKIT_RUNS": str(small)}, text=True, capture_output=True
    )
    assert "No space left on device" in done.stderr
    rest = labkit.train(resume=tmp_path / "rescued", steps=301)
    assert (len(labkit.load(tmp_path / "rescued").steps), len(rest.steps)) == (600, 2)
