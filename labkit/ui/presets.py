"""The classic experiments, as values for the dashboard's controls. Tests check what each says will happen."""

from typing import Any, NamedTuple


class Preset(NamedTuple):
    hint: str
    values: dict[str, Any]


_VGG = {"clock": "virtual", "model": "vgg16 profile", "batch_size": 64, "workers": 8}
_DIGITS = {"clock": "virtual", "model": "mlp", "gpu": "cpu", "workers": 4}

PRESETS = {
    "one busy server": Preset(
        "Eight workers share one server's link. Try 8 servers, and then allreduce.", _VGG
    ),
    "the needless wait": Preset(
        "No gradient leaves until backward has ended. Turn on overlap, under More settings.",
        _VGG | {"workers": 2, "servers": 2, "gpu": "k80", "overlap": False},
    ),
    "a slow rank 0": Preset(
        "Every worker waits for rank 0. Try dist_async, and see who waits then.",
        _DIGITS | {"slow_phase": "copy", "slow_by": 2},
    ),
    "stale gradients": Preset(
        "Each gradient is many updates old, and training is ruined. Try momentum 0, under More settings.",
        _DIGITS | {"kvstore": "dist_async", "workers": 16, "lr": 0.3},
    ),
    "a thin network": Preset(
        "The ring is bound by its 1 Gbit/s links. Try a compression, under More settings.",
        _DIGITS | {"kvstore": "allreduce", "network": "1gbe"},
    ),
    "64 GPUs": Preset(
        "Eight hosts of eight GPUs sum within each host first. Try dist_sync, which does not.",
        _VGG
        | {"model": "resnet50 profile", "kvstore": "dist_device_sync", "workers": 64}
        | {"servers": 8, "gpus_per_host": 8},
    ),
}
