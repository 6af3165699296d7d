"""The dashboard's controls, and the settings that they stand for."""

import math
from collections.abc import Callable, Iterable
from typing import Any, get_args

import ipywidgets as widgets

from labkit.comm.allreduce import ALGORITHMS
from labkit.compression.compressors import COMPRESSORS
from labkit.config import presets
from labkit.config.cluster import VirtualCluster
from labkit.config.settings import Config
from labkit.config.straggler import Straggler
from labkit.data.sources import DATASETS
from labkit.kvstore.registry import STORES, kind_of, name_of
from labkit.nn.zoo import IMAGENET_MODELS, MODELS
from labkit.optimizer import OPTIMIZERS
from labkit.runs.profile import Profile
from labkit.ui.notebook import close_all

TIME_LIMIT = 300  # seconds
_MAIN = (
    ("kvstore", "workers", "servers", "model"),
    ("lr", "batch_size", "dataset", "clock"),
    ("slow_rank", "slow_phase", "slow_by", "max_seconds"),
)
_VIRTUAL = ("network", "gpu", "gpus_per_host")
_ADVANCED = (
    ("overlap", "priority", "bucket_mb", "placement"),
    ("algorithm", "compression", "dtype", "accumulate"),
    ("optimizer", "momentum", "max_lag", "local_steps"),
    ("lamda", "async_scale", "lr_scaling", "warmup_epochs"),
)
# These are passed to `launch` as they are.
_PLAIN = ("kvstore", "workers", "servers", "lr", "batch_size", *(name for row in _ADVANCED for name in row))


class _Own:
    """Wraps a setting that is not a name, which a dropdown could not compare with its other options."""

    def __init__(self, value: Any):
        self.value = value


class Controls:
    """`config` sets the controls at first, and supplies the settings that have none."""

    def __init__(self, config: Config, given: dict[str, Any], cluster: Any):
        virtual = isinstance(cluster, VirtualCluster)
        self._given = given
        self._real: Any = None if virtual else cluster
        self._virtual: VirtualCluster = cluster if virtual else VirtualCluster()
        self._config = config
        self._stragglers: tuple[Straggler, ...] | None = config.stragglers  # until a control replaces them
        straggler = config.stragglers[0] if config.stragglers else Straggler(delay=0)
        rate = 0.03 if callable(config.lr) else config.lr
        models = [
            *(name for name in MODELS if name not in IMAGENET_MODELS),
            *(f"{name} profile" for name in IMAGENET_MODELS),
        ]
        exponent = math.log10(rate or 1e-9)
        self.widgets: dict[str, Any] = {
            "kvstore": _choice("kvstore", STORES, config.kvstore),
            "workers": _number("workers", config.workers),
            "servers": _number("servers", max(config.servers, 1)),
            "model": _choice("model", models, config.model),
            "lr": widgets.FloatLogSlider(
                rate, min=min(-4, exponent), max=max(0, exponent), step=0.05, description="learning rate"
            ),
            "batch_size": widgets.SelectionSlider(
                options=sorted({*(2**power for power in range(10)), config.batch_size}),
                value=config.batch_size,
                description="batch size",
            ),
            "dataset": _choice("dataset", DATASETS, config.dataset or "digits"),
            "clock": _choice("cluster", ("real", "virtual"), "virtual" if virtual else "real"),
            "slow_rank": _number("straggler", straggler.rank, least=0),
            "slow_phase": _choice("is slow in", _options(Straggler, "phase"), straggler.phase),
            "slow_by": widgets.IntSlider(
                delay := round(straggler.delay * 1000), max=max(100, delay), description="by (ms)"
            ),
            "max_seconds": widgets.BoundedFloatText(
                config.max_seconds or 0, max=1e9, description="time limit (s)"
            ),
            "network": _choice("network", presets.NETWORKS, self._virtual.network),
            "gpu": _choice("GPU", presets.GPUS, self._virtual.gpu),
            "gpus_per_host": _number("GPUs a host", self._virtual.gpus_per_host),
            "overlap": widgets.Checkbox(config.overlap, description="overlap"),
            "priority": widgets.Checkbox(config.priority, description="priority"),
            "bucket_mb": widgets.BoundedFloatText(config.bucket_mb, max=1e9, description="bucket (MB)"),
            "placement": _choice("placement", _options(Config, "placement"), config.placement),
            "algorithm": _choice("algorithm", ("auto", *ALGORITHMS), config.algorithm),
            "compression": _choice("compression", ("none", *COMPRESSORS), config.compression or "none"),
            "dtype": _choice("precision", _options(Config, "dtype"), config.dtype),
            "accumulate": _number("accumulate", config.accumulate),
            "optimizer": _choice("optimizer", OPTIMIZERS, config.optimizer),
            "momentum": widgets.BoundedFloatText(
                config.momentum, max=0.9999, step=0.05, description="momentum"
            ),
            "lamda": widgets.BoundedFloatText(config.lamda, max=1e9, description="DC-ASGD λ"),
            "async_scale": _choice("divide by", _options(Config, "async_scale"), config.async_scale),
            "lr_scaling": _choice("lr scaling", ("none", "linear", "sqrt"), config.lr_scaling or "none"),
            "warmup_epochs": widgets.BoundedFloatText(
                config.warmup_epochs, max=1e9, description="warm-up", tooltip="epochs"
            ),
            "max_lag": _number("max lag", config.max_lag, least=0),
            "local_steps": _number("local steps", config.local_steps),
        }
        self._first = {name: widget.value for name, widget in self.widgets.items()}
        self.widgets["lr"].readout_format = ".2g"
        for name, widget in self.widgets.items():
            widget.style.description_width, widget.layout.width, widget.layout.margin = "84px", "25%", "1px 0"
            widget.add_class(f"labkit-{name}")
            if hasattr(widget, "continuous_update"):
                widget.continuous_update = False
            widget.observe(self._enable, "value")
        self._loading = False
        self.on(("slow_rank", "slow_phase", "slow_by"), lambda: setattr(self, "_stragglers", None))
        self._virtual_row = self._row(_VIRTUAL)
        self.main = widgets.VBox([*map(self._row, _MAIN), self._virtual_row])
        self.advanced = widgets.VBox([*map(self._row, _ADVANCED)])
        self._enable()

    def __getitem__(self, name: str) -> Any:
        value = self.widgets[name].value
        return value.value if isinstance(value, _Own) else value

    def on(self, names: Iterable[str], action: Callable[[], object]) -> None:
        for name in names:
            self.widgets[name].observe(lambda _: self._loading or action(), "value")

    def load(self, values: dict[str, Any]) -> None:
        """Set these controls, and all others to labkit's defaults, without setting off any action."""
        plain = Controls(Config(), {}, None)
        self._loading, self._stragglers, self._given, self._virtual = True, None, {}, VirtualCluster()
        self._config, self._first = plain._config, plain._first
        for name, value in (plain._first | {"max_seconds": TIME_LIMIT} | values).items():
            self.widgets[name].value = value
        self._loading = False
        close_all(plain.main)
        close_all(plain.advanced)

    def settings(self) -> dict[str, Any]:
        """For `launch`. A control that does not apply leaves its setting at the default."""
        settings = {name: value for name, value in self._given.items() if name not in self.widgets}
        if self["clock"] == "virtual":
            settings = {name: x for name, x in settings.items() if name not in ("device", "transport")}
        settings |= {name: self[name] for name in _PLAIN if not self.widgets[name].disabled}
        settings |= {"model": self._model(), "dataset": self["dataset"], "stragglers": self.stragglers()}
        settings["max_seconds"] = self["max_seconds"] or None
        for name in "compression", "lr_scaling":
            if settings.get(name) == "none":
                del settings[name]
        if isinstance(settings["model"], Profile):
            del settings["dataset"]
        elif self["lr"] == self._first["lr"]:
            settings["lr"] = self._config.lr  # which may be a function
        else:
            settings["lr"] = self.rate()
        if "global_batch_size" in settings:
            del settings[
                "batch_size" if self["batch_size"] == self._first["batch_size"] else "global_batch_size"
            ]
        return settings

    def rate(self) -> float:
        """As the slider shows it."""
        return float(f"{self['lr']:.2g}")

    def stragglers(self) -> tuple[Straggler, ...]:
        if self._stragglers is not None:
            return self._stragglers
        straggler = Straggler(rank=self["slow_rank"], phase=self["slow_phase"], delay=self["slow_by"] / 1000)
        return (straggler,) if straggler.delay else ()

    def cluster(self) -> Any:
        if self["clock"] == "real":
            return self._real
        return self._virtual.replace(
            **{name: self[name] for name in _VIRTUAL if self[name] != self._first[name]}
        )

    def _model(self) -> Any:
        model = self["model"]
        return Profile(model.split()[0]) if isinstance(model, str) and model.endswith(" profile") else model

    def _row(self, names: Iterable[str]) -> Any:
        return widgets.HBox([self.widgets[name] for name in names])

    def _enable(self, _: object = None) -> None:
        kvstore, kind, model = self["kvstore"], kind_of(self["kvstore"]), self["model"]
        learns = not (isinstance(model, Profile) or str(model).endswith(" profile"))
        applies = {
            "servers": kind.servers,
            "placement": kind.servers,
            "priority": kind.servers,
            "algorithm": kind.takes_algorithm,
            "compression": kind.compressors is not None,
            "max_lag": kvstore == "dist_ssp",
            "local_steps": kvstore == "local_sgd",
            "lamda": learns and self["optimizer"] == "dcasgd",
            "async_scale": learns and kvstore in ("dist_async", "dist_ssp"),
            **dict.fromkeys(("dataset", "lr", "momentum", "lr_scaling", "warmup_epochs"), learns),
        }
        for name, enabled in applies.items():
            self.widgets[name].disabled = not enabled
        self._virtual_row.layout.display = None if self["clock"] == "virtual" else "none"


def _choice(description: str, names: Iterable[str], value: Any) -> Any:
    """A dropdown of names. A value that is not among them, such as the user's own model, is added."""
    options: dict[str, Any] = {name: name for name in names}
    if not (isinstance(value, str) and value in options):
        shown = "your arrays" if isinstance(value, tuple | list) else str(value)
        shown = name_of(value) if shown.startswith("<") or len(shown) > 60 else shown
        options[shown] = value = _Own(value)
    return widgets.Dropdown(options=options, value=value, description=description)


def _number(description: str, value: int, least: int = 1) -> Any:
    return widgets.BoundedIntText(value, min=least, max=max(4096, value), description=description)


def _options(settings: Any, name: str) -> tuple[str, ...]:
    return get_args(settings.model_fields[name].annotation)
