"""Predicted against measured step times, on four hosts with shaped links. It needs Linux and root.

    sudo python3 env/run.py python benchmarks/calibration.py [seconds of compute in a step]

It exits with 1 if a prediction is off by more than 10%. Compute is a `Profile`'s, which sleeps, so that the
hosts do not compete for this machine's cores; the buffers, sockets, links and updates are real.
"""

import itertools
import os
import sys
import tempfile
from pathlib import Path

import labkit

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from hosts import Hosts


def main(compute):
    hosts, worst = Hosts(4), 0
    with hosts.cluster() as cluster:
        for rate, megabytes in ("200mbit", 2), ("1gbit", 10):
            hosts.limit(rate)
            virtual = labkit.calibrate(cluster.client)
            print(f"\n{rate}, {megabytes} MB: found {virtual.bandwidth}, unfairness {virtual.unfairness}")
            print(f"{'':28}{'measured':>11}{'virtual':>11}{'error':>8}")
            model = labkit.Profile(megabytes=megabytes, layers=5, samples_per_second=32 / compute)
            for kvstore, overlap in itertools.product(
                ("dist_sync", "dist_async", "allreduce"), (True, False)
            ):
                settings = {
                    "kvstore": kvstore,
                    "overlap": overlap,
                    "workers": 3,
                    "bucket_mb": 0,
                    "steps": 60 if kvstore == "dist_async" else 16,
                }
                measured, predicted = (
                    96e3 / labkit.train(model=model, cluster=where, **settings).throughput
                    for where in (cluster.client, virtual)
                )
                worst = max(worst, abs(error := predicted / measured - 1))
                print(
                    f"{kvstore:12}overlap={overlap!s:8}{measured:>8.0f} ms{predicted:>8.0f} ms{error:>+8.1%}",
                    flush=True,
                )
    print(f"\nworst error {worst:.1%}")
    return int(worst > 0.10)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["LABKIT_RUNS"]:
        sys.exit(main(float(sys.argv[1]) if sys.argv[1:] else 0.3))
