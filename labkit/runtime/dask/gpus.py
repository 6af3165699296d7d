"""The GPUs that this process can use."""

import re
from dataclasses import dataclass, field
from importlib import metadata, util

from labkit.device import has_nccl, list_gpus

NO_CUPY = "CuPy is not installed"


@dataclass(frozen=True)
class GpuList:
    names: dict[str, str] = field(default_factory=dict)  # by bus id, in CUDA's order
    nccl: bool = False
    trouble: str = ""  # why there are none
    clash: str = ""  # as from `cuda_clash`

    @property
    def is_faulty(self) -> bool:
        """CuPy is installed, and cannot be used."""
        return self.trouble not in ("", NO_CUPY)

    def number_of(self, bus_id: str) -> int:
        """As CUDA counts them in this process."""
        return list(self.names).index(bus_id)


def has_cupy() -> bool:
    return util.find_spec("cupy") is not None


def find_gpus() -> GpuList:
    """The first call imports CuPy, which on a shared file system can take a minute."""
    if not has_cupy():
        return GpuList(trouble=NO_CUPY)
    try:
        names = list_gpus()
        from cupy.cuda import nvrtc

        nvrtc.getVersion()  # CuPy finds a GPU with the driver alone, but compiles each kernel with this
    except Exception as error:
        cause = next((line for line in str(error).splitlines() if line.strip("= ")), "")
        return GpuList(trouble=f"CuPy failed with {type(error).__name__}: {cause}")
    clash = cuda_clash([each.name or "" for each in metadata.distributions()])
    return GpuList(names, has_nccl(), clash=clash)


def describe_devices() -> dict[str, str]:
    """For `labkit doctor`. What is under "but" needs mending; a host with no GPU is no fault."""
    gpus = find_gpus()
    found = {"devices": ", ".join(["cpu", *gpus.names.values()])}
    if gpus.is_faulty:
        found["no GPU as"] = gpus.trouble
    if gpus.clash:
        found["but"] = gpus.clash
    return found


def cuda_clash(packages: list[str]) -> str:
    """What is wrong, if these installed packages are for more than one major version of CUDA.

    >>> cuda_clash(["cupy-cuda13x", "nvidia-nccl-cu13", "torch"])
    ''
    >>> cuda_clash(["cupy-cuda12x", "nvidia-nccl-cu13", "torch"])
    'cupy-cuda12x and nvidia-nccl-cu13 are for different versions of CUDA; see docs/gpus.md'
    """
    majors = {}
    for name in sorted(name.replace("_", "-") for name in packages):
        if found := re.fullmatch(r"(?:cupy-cuda|nvidia-nccl-cu)(\d\d)x?", name):
            majors[name] = found[1]
    if len(set(majors.values())) < 2:
        return ""
    return f"{' and '.join(majors)} are for different versions of CUDA; see docs/gpus.md"
