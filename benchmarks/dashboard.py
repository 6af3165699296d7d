"""A frame's time and the caller's memory, early and late in a run of 100,000 steps.

python3 env/run.py python benchmarks/dashboard.py
"""

import os
import statistics
import tempfile
import time

import psutil

import labkit
from labkit.plots.figure import RunFigure


def main():
    run = labkit.launch(model=labkit.nn.mlp(hidden=4), batch_size=4, steps=100_000)
    figure, first = RunFigure(), None
    for step in (10_000, 25_000, 50_000, 75_000, 100_000):
        while run._record.count("steps") < 2 * step and not run.error:
            time.sleep(0.1)
        times = []
        for _ in range(5):
            start = time.thread_time()
            figure.draw([run._record]).png()
            times.append(time.thread_time() - start)
        frame, memory = statistics.median(times), psutil.Process().memory_info().rss
        first = first or (frame, memory)
        print(
            f"step {step:>7,}: a frame takes {frame * 1e3:.0f} ms of CPU ({frame / first[0]:.2f}x); "
            f"memory {memory / 1e6:.0f} MB ({memory / first[1]:.2f}x)"
        )
    run.wait()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["LABKIT_RUNS"]:
        main()
