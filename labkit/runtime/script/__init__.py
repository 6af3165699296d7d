"""Running a user's script on each rank, as torchrun does.

A script may exit, crash, hang in C++ or change any global, so it gets a `process` of its own, with torchrun's
`environment`. On the Dask worker an `agent` passes messages between that process and the caller, in the terms
of `protocol`. The script notes each collective in a `call_log`. In the caller, a `monitor` compares the
ranks' `calls` to find who is at fault. `labkit.pytorch.script` is what runs inside the process.
"""
