"""One rank's steps, from a trace of PyTorch's profiler.

`worker` has the outline. It cuts the trace into `steps`, gives each the phases of the `host`, and replaces
those with what the `gpu` did, if the trace has kernels. `names` knows what the profiler calls things.
"""

from labkit.importers.pytorch.worker import SOURCE, WITH_ARGS, read_worker, wrote

__all__ = ["SOURCE", "WITH_ARGS", "read_worker", "wrote"]
