"""The measured runtime: a rank is a task on a Dask worker.

Dask places the ranks and carries control and telemetry. Gradients travel directly, by `labkit.transport`.

In the caller, an `execution` gets a `reservation`: it waits in the `run_queue`, takes a `survey`, chooses a
`placement` and arranges the `rendezvous`. Then its `supervisor` starts the ranks, and a `watchdog` reads
their reports. With no cluster given, it uses the `embedded` one.

On a Dask worker, `handlers` answer the caller's `rpc` in the terms of `protocol`. They keep a `rank_process`,
which holds each `rank`.
"""
