"""What watching a script costs, and what `backend="labkit"` gains. Run it on a quiet machine.

Each round runs the same DDP script on two ranks under each launcher in turn, and figures are ratios within a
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
BALANCED = (512, 24, 32, 100)
HEAVY_ON_COMMUNICATION = (2048, 6, 4, 40)


def step_under_torchrun(file, job):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, "--nproc-per-node=2", SCRIPT, file, *map(str, job)]
    subprocess.run(command, check=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    return float(file.read_text())


def step_under_labkit(file, job, backend=None):
    labkit.torchrun(SCRIPT, file, *job, workers=2, backend=backend).wait()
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
        os.environ["LABKIT_RUNS"] = folder
        file = Path(folder, "seconds")
        watched = [(step_under_labkit(file, BALANCED), step_under_torchrun(file, BALANCED)) for _ in rounds]
        show("Watched over torchrun", watched)
        job = HEAVY_ON_COMMUNICATION
        backends = [(step_under_torchrun(file, job), step_under_labkit(file, job, "labkit")) for _ in rounds]
        show("torchrun with gloo over labkit's backend", backends)


if __name__ == "__main__":
    main()
