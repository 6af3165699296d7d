"""What watching a script costs, and what `backend="labkit"` gains. Run it on a quiet machine.

Each round runs the same DDP script under each launcher in turn, and figures are ratios within a
round.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import labkit

SCRIPT = Path(__file__).parent / "contestants" / "ddp_script.py"
# The width and number of layers, the batch, and the steps that are timed.
ALONE = (512, 24, 64, 60)
BALANCED = (512, 24, 32, 60)
HEAVY_ON_COMMUNICATION = (2048, 6, 4, 20)


def step_under_torchrun(file, job, ranks=2):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, f"--nproc-per-node={ranks}", SCRIPT, file, *map(str, job)]
    subprocess.run(command, check=True)
    return float(file.read_text())


def step_under_labkit(file, job, ranks=2, backend=None):
    labkit.torchrun(SCRIPT, file, *job, workers=ranks, backend=backend).wait()
    return float(file.read_text())


def show(title, pairs):
    ratios = [first / second for first, second in pairs]
    first, second = (1e3 * statistics.median(times) for times in zip(*pairs, strict=True))
    spread = f"{min(ratios):.3f} to {max(ratios):.3f}"
    print(f"{title}: {statistics.median(ratios):.3f} ({spread}); {first:.1f} ms against {second:.1f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = range(parser.parse_args().rounds)
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(LABKIT_RUNS=folder, OMP_NUM_THREADS="1")
        file = Path(folder, "seconds")
        for ranks, job in (1, ALONE), (2, BALANCED):
            pairs = [
                (step_under_labkit(file, job, ranks), step_under_torchrun(file, job, ranks)) for _ in rounds
            ]
            show(f"Watched over torchrun, on {ranks} of {os.cpu_count()} cores", pairs)
        job = HEAVY_ON_COMMUNICATION
        backends = [
            (step_under_torchrun(file, job), step_under_labkit(file, job, backend="labkit")) for _ in rounds
        ]
        show("torchrun with gloo over labkit's backend", backends)


if __name__ == "__main__":
    main()
