"""What large virtual runs cost in real time and memory.

python3 env/run.py python benchmarks/simulator.py
"""

import os
import tempfile
import time
from contextlib import suppress

import psutil

import labkit

CASES = {
    "ResNet-50 profile, dist_device_sync, 16 hosts of 16 GPUs, 5 steps": {
        "model": labkit.Profile("resnet50"),
        "kvstore": "dist_device_sync",
        "workers": 256,
        "servers": 16,
        "steps": 5,
        "cluster": labkit.VirtualCluster(gpus_per_host=16, hosts=16, jitter=0.02),
    },
    **{
        f"digits with real gradients, {kvstore}, 32 workers, 20 epochs": {
            "kvstore": kvstore,
            "workers": 32,
            "cluster": labkit.VirtualCluster(),
        }
        for kvstore in ("dist_sync", "dist_async", "allreduce")
    },
}


def memory():
    """Of this process and the simulation's together."""
    total = 0
    for process in [psutil.Process(), *psutil.Process().children()]:
        with suppress(psutil.Error):
            total += process.memory_info().rss
    return total


def main():
    for name, settings in CASES.items():
        start, peak = time.perf_counter(), 0
        run = labkit.launch(**settings)
        while run.status in ("queued", "running"):
            peak = max(peak, memory())
            time.sleep(0.05)
        run.wait()
        print(f"{name:70}{time.perf_counter() - start:6.1f} s{peak / 1e6:7.0f} MB", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["LABKIT_RUNS"]:
        main()
