"""A worker on a GPU. Only these modules need CuPy, and they are imported only once a run has a GPU.

`transport` puts the parts together. The `endpoint` sends arrays by `nccl`, or by `staging` them on the host.
The `clock` and the `timeline` time spans by CUDA's `events`.
"""
