"""How bytes move between real processes. Nothing here knows who started them.

`transport.Transport` holds one rank's parts; `cpu` and `gpu` each put one together. The parts are:

- `endpoint`, which moves messages over `connections` (built on `tcp`) and `shared_memory`, into an `inbox`;
- `shared_allreduce` and `mpi`, two quicker ways to sum;
- `clock`, the wall clock on which all ranks agree;
- `threads`, which are a rank's lanes, and `waits`, through which any of them can be seen and interrupted.
"""
