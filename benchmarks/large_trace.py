"""What reading a large PyTorch trace costs in time and memory.

python3 env/run.py python benchmarks/large_trace.py [MB]

The trace repeats the ten steps of a real one. A fresh process reads it, so that the peak is the reader's.
"""

import gzip
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from labkit.importers import read_outside

SAMPLE = Path(__file__).parent.parent / "notebooks/samples/torch-ddp/rank0.pt.trace.json.gz"


def write_trace(path, size, shapes):
    """Without shapes an event is shorter, so a file of the same size has more of them."""
    trace = json.loads(gzip.decompress(SAMPLE.read_bytes()))
    events = trace.pop("traceEvents")
    if not shapes:
        for event in events:
            event["args"] = {
                name: value for name, value in event.get("args", {}).items() if "Input" not in name
            }
    steps = [event for event in events if event["name"].startswith("ProfilerStep#")]
    period = max(step["ts"] + step["dur"] for step in steps) - min(step["ts"] for step in steps)
    written = 0
    with path.open("w") as file:
        file.write(json.dumps(trace)[:-1] + ', "traceEvents": [')
        while file.tell() < size:
            file.write(", " * bool(written) + json.dumps(events)[1:-1])
            written += len(events)
            for event in events:
                event["ts"] = round(event["ts"] + period, 3)
            for step in steps:
                step["name"] = f"ProfilerStep#{int(step['name'].partition('#')[2]) + len(steps)}"
        file.write("]}")
    return written


def peak_memory():
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def measure(path):
    start = time.perf_counter()
    record = read_outside(path)
    print(
        f"{record.count('steps'):7,} steps{time.perf_counter() - start:6.1f} s{peak_memory() / 1e6:7,.0f} MB"
    )


def main(megabytes):
    with tempfile.TemporaryDirectory() as folder:
        for shapes in True, False:
            events = write_trace(path := Path(folder, "rank0.json"), megabytes * 1e6, shapes)
            case = f"{path.stat().st_size / 1e6:.0f} MB {'with' if shapes else 'without'} shapes"
            print(f"{case:22}{events:10,} events", end="", flush=True)
            subprocess.run([sys.executable, __file__, "--read", path], check=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--read"]:
        measure(Path(sys.argv[2]))
    else:
        main(float(sys.argv[1]) if sys.argv[1:] else 200)
