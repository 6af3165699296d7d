"""What PyTorch's profiler calls things, from version 1.8 on."""

import re
from functools import lru_cache

# Categories of slices. Before version 1.13, the user's labels and the profiler's marks count as operators.
OPERATORS = ("cpu_op", "operator")
ON_HOST = (*OPERATORS, "user_annotation")
LAUNCHES = ("cuda_runtime", "cuda_driver", "hip_runtime", "xpu_runtime", "mtia_runtime", "runtime")
ON_GPU = ("kernel", "gpu_memcpy", "gpu_memset", "memcpy", "memset")

STEP_MARK = "ProfilerStep#"
OPTIMIZER_STEP = "Optimizer.step"
COLLECTIVE_CALLS = ("gloo:", "nccl:")

# How the names begin that give a phase away
_LANDMARKS = {
    "data": re.compile(r"enumerate\(DataLoader\)"),
    "forward": re.compile(r"(Distributed|FullySharded)DataParallel\.forward"),
    # Before version 1.10, nothing wraps the nodes of the backward pass, such as `AddmmBackward`.
    "backward": re.compile(r"autograd::engine::evaluate_function|torch::autograd::|\w+Backward\d*$"),
    "copy": re.compile(r"torch\.distributed\.ddp\.reducer::copy_bucket_to_grad"),
    "update": re.compile(r"Optimizer\."),
}
_COLLECTIVE_KERNEL = re.compile(r"\b(nccl|rccl|msccl)")  # the last two are AMD's


@lru_cache(maxsize=4096)
def landmark(name: str) -> str:
    """The phase that a slice's name gives away, or "" if it gives none.

    >>> landmark("ReluBackward1"), landmark("aten::relu")
    ('backward', '')
    """
    return next((phase for phase, start in _LANDMARKS.items() if start.match(name)), "")


@lru_cache(maxsize=4096)
def is_collective_kernel(name: str) -> bool:
    return bool(_COLLECTIVE_KERNEL.search(name))
