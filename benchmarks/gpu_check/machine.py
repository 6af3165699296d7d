"""Print the cards and the versions that the results belong to. It fails if the check cannot use a card."""

import os
import platform
import sys
from importlib import metadata

import labkit
from labkit.runtime.dask.gpus import find_gpus


def main():
    print(f"{platform.platform()}, {os.cpu_count()} cores, Python {platform.python_version()}")
    versions = [f"{name} {metadata.version(name)}" for name in ("numpy", "distributed")]
    print(f"labkit {labkit.__version__}, {', '.join(versions)}")
    cards = find_gpus()
    if not cards.names:
        return f"There is no GPU to use: {cards.trouble}."

    import cupy
    import torch
    from cupy.cuda import nccl, runtime

    print(f"GPUs: {', '.join(cards.names.values())}")
    print(f"CuPy {cupy.__version__}, NCCL {nccl.get_version() if cards.nccl else 'missing'}")
    print(f"CUDA {runtime.runtimeGetVersion()}, on a driver for {runtime.driverGetVersion()}")
    print(f"PyTorch {torch.__version__}")
    if cupy.__version__ != "stand-in" and not torch.cuda.is_available():
        return "This build of PyTorch cannot use the GPU."
    return cards.clash or 0


if __name__ == "__main__":
    sys.exit(main())
