"""Records made from other programs' files: PyTorch traces, MXNet profiles and training logs."""

from labkit.importers.reader import read_outside

__all__ = ["read_outside"]
