"""The dashboard's controls, and the settings that they stand for."""

import math
from collections.abc import Callable, Iterable
from typing import Any, get_args

import ipywidgets as widgets

from labkit.config import presets
from labkit.config.catalog import SETTINGS
from labkit.config.cluster import VirtualCluster
from labkit.config.groups import ExchangeSettings
from labkit.config.settings import Config
from labkit.config.straggler import Straggler
from labkit.data import arithmetic
from labkit.data.sources import DATASETS
from labkit.kvstore.registry import STORES, traits_of
from labkit.nn.zoo import IMAGENET_MODELS, MODELS
from labkit.optimizer import OPTIMIZERS
from labkit.runs.profile import Profile
from labkit.ui.inputs import NONE, control_for, dropdown, value_of, whole_number
from labkit.ui.notebook import close_all

TIME_LIMIT = 300  # seconds
_PROFILE = " profile"  # follows the name of a model that is to be timed and not trained
_MAIN = (
    ("kvstore", "workers", "servers", "model"),
    ("lr", "batch_size", "dataset", "clock"),
    ("slow_rank", "slow_phase", "slow_by", "max_seconds"),
)
_VIRTUAL = ("network", "gpu", "gpus_per_host")
_SOME_RATE = 0.03  # where the slider starts, if the learning rate is not a number
_ROW = 4  # controls
# The settings whose definitions ask for a control, with the exchange's first.
_ADVANCED = [name for name, setting in SETTINGS.items() if setting.about.control]
_ADVANCED.sort(key=lambda name: name not in ExchangeSettings.model_fields)
# These are passed to `launch` as they are.
_PLAIN = ("kvstore", "workers", "servers", "lr", "batch_size", *_ADVANCED)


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
        rate = _SOME_RATE if config.lr is None or callable(config.lr) else config.lr
        dataset = "digits" if config.dataset is None else config.dataset  # `or` would ask a stream its length
        models = [
            *(name for name in MODELS if name not in IMAGENET_MODELS),
            *(name + _PROFILE for name in IMAGENET_MODELS),
        ]
        delay = round(straggler.delay * 1000)
        exponent = math.log10(rate or 1e-9)
        self.widgets: dict[str, Any] = {
            "kvstore": dropdown("kvstore", STORES, config.kvstore),
            "workers": whole_number("workers", config.workers),
            "servers": whole_number("servers", max(config.servers, 1)),
            "model": dropdown("model", models, config.model),
            "lr": widgets.FloatLogSlider(
                rate, min=min(-4, exponent), max=max(0, exponent), step=0.05, description="learning rate"
            ),
            "batch_size": widgets.SelectionSlider(
                options=sorted({*(2**power for power in range(10)), config.batch_size}),
                value=config.batch_size,
                description="batch size",
            ),
            "dataset": dropdown("dataset", [*DATASETS, arithmetic.NAME], dataset),
            "clock": dropdown("cluster", ("real", "virtual"), "virtual" if virtual else "real"),
            "slow_rank": whole_number("straggler", straggler.rank, least=0),
            "slow_phase": dropdown(
                "is slow in", get_args(Straggler.model_fields["phase"].annotation), straggler.phase
            ),
            "slow_by": widgets.IntSlider(delay, max=max(100, delay), description="by (ms)"),
            "max_seconds": widgets.BoundedFloatText(
                config.max_seconds or 0, max=1e9, description="time limit (s)"
            ),
            "network": dropdown("network", presets.NETWORKS, self._virtual.network),
            "gpu": dropdown("GPU", presets.GPUS, self._virtual.gpu),
            "gpus_per_host": whole_number("GPUs a host", self._virtual.gpus_per_host),
        }
        self.widgets |= {name: control_for(name, getattr(config, name)) for name in _ADVANCED}
        self._first = {name: widget.value for name, widget in self.widgets.items()}
        self.widgets["lr"].readout_format = ".2g"
        for name, widget in self.widgets.items():
            widget.style.description_width = "84px"
            widget.layout.width = "25%"
            widget.layout.margin = "1px 0"
            widget.add_class(f"labkit-{name}")
            if hasattr(widget, "continuous_update"):
                widget.continuous_update = False
            widget.observe(self._enable, "value")
        self._loading = False
        self.on(("slow_rank", "slow_phase", "slow_by"), lambda: setattr(self, "_stragglers", None))
        self._virtual_row = self._row(_VIRTUAL)
        self.main = widgets.VBox([*map(self._row, _MAIN), self._virtual_row])
        self.advanced = widgets.VBox(
            [self._row(_ADVANCED[start : start + _ROW]) for start in range(0, len(_ADVANCED), _ROW)]
        )
        self._enable()

    def __getitem__(self, name: str) -> Any:
        return value_of(self.widgets[name])

    def on(self, names: Iterable[str], action: Callable[[], object]) -> None:
        for name in names:
            self.widgets[name].observe(lambda _: self._loading or action(), "value")

    def load(self, values: dict[str, Any]) -> None:
        """Set these controls, and all others to labkit's defaults, without setting off any action."""
        plain = Controls(Config(), {}, None)
        self._loading = True
        self._stragglers = None
        self._given = {}
        self._virtual = VirtualCluster()
        self._config = plain._config
        self._first = plain._first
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
        for name in _ADVANCED:
            if name in settings and SETTINGS[name].default is None and settings[name] in (NONE, 0):
                del settings[name]
        if isinstance(settings["model"], Profile):
            del settings["dataset"]
        elif self.leaves_rate_to_optimizer():
            del settings["lr"]
        elif self["lr"] == self._first["lr"] and self._config.lr is not None:
            settings["lr"] = self._config.lr  # which may be a function
        else:
            settings["lr"] = self.rate()
        if "global_batch_size" in settings:
            slider_was_moved = self["batch_size"] != self._first["batch_size"]
            del settings["global_batch_size" if slider_was_moved else "batch_size"]
        return settings

    def leaves_rate_to_optimizer(self) -> bool:
        """The user's own optimizer keeps its rate, unless they give another or move the slider."""
        slider_was_moved = self["lr"] != self._first["lr"]
        return callable(self["optimizer"]) and self._given.get("lr") is None and not slider_was_moved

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
        if isinstance(model, str) and model.endswith(_PROFILE):
            return Profile(model.removesuffix(_PROFILE))
        return model

    def _row(self, names: Iterable[str]) -> Any:
        return widgets.HBox([self.widgets[name] for name in names])

    def _enable(self, _: object = None) -> None:
        """Grey out the controls that mean nothing beside the others' values."""
        for name, widget in self.widgets.items():
            if name in SETTINGS:
                widget.disabled = not self._applies(name)
        self.widgets["lr"].readout = not self.leaves_rate_to_optimizer()  # it would show a rate not in use
        self._virtual_row.layout.display = None if self["clock"] == "virtual" else "none"

    def _applies(self, name: str) -> bool:
        traits = traits_of(self["kvstore"])
        model = self["model"]
        is_profile = isinstance(model, Profile) or str(model).endswith(_PROFILE)
        if is_profile and SETTINGS[name].about.needs_data:
            return False
        if any(name in traits_of(store).own_settings for store in STORES):
            return isinstance(self["kvstore"], str) and name in traits.own_settings
        if name == "compression":
            return traits.takes_compression != "none"
        if name in ("momentum", "lamda") and callable(self["optimizer"]):
            return False
        if name == "lamda":
            return hasattr(OPTIMIZERS[self["optimizer"]], "lamda")
        return True
