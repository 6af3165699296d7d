"""The measured runtime: a rank is a task on a Dask worker.

Dask places the ranks and carries control and telemetry. Gradients travel directly between ranks.

In the caller: `embedded` starts a cluster, `placement` reserves Dask workers, `supervisor` watches them.
On a Dask worker: a `seat` holds an `endpoint` for each of its ranks, built on `links`, `arena` and `waits`.
"""
