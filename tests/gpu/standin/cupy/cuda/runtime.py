import os


def _visible():
    return list(filter(None, os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")))


def getDeviceCount():
    if not _visible():
        raise RuntimeError("cudaErrorNoDevice")
    return len(_visible())


def deviceGetPCIBusId(device):
    return f"0000:0{_visible()[device]}:00.0"


def getDeviceProperties(device):
    return {"name": b"stand-in"}
