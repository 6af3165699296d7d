"""A cluster that exists only on the virtual clock."""

from ast import literal_eval
from itertools import pairwise
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from labkit.config import presets, units
from labkit.config.validated import Count, Index, NonNegative, Positive, Validated
from labkit.errors import ConfigError, check_choice

_OF_A_NETWORK = ("network", "curve", "bandwidth", "link_efficiency", "latency", "message_cost", "unfairness")
_OF_A_GPU = ("gpu", "tflops", "memory", "memory_bandwidth", "launch_time")
_OF_A_HOST = (*_OF_A_GPU, "gpus_per_host", "bus_bandwidth", "bus_curve")


class VirtualCluster(Validated):
    """Hardware that you describe. Pass one as `cluster=`, and times are computed and not measured.

    docs/settings.md#a-virtual-cluster says what each argument means, and docs/virtual-cluster.md says how the
    times are computed.

    >>> VirtualCluster(network="25gbe", gpu="a100", gpus_per_host=8).replace(latency="20 us")
    labkit.VirtualCluster(network='25gbe', gpu='a100', gpus_per_host=8, latency='20 us')
    >>> VirtualCluster(machine="dgx-h100").bandwidth
    '3200 Gbit/s'
    """

    machine: str | None = None
    """A preset for a whole host, such as `"dgx-h100"`.

    It sets `gpu`, `gpus_per_host`, `network` and `bandwidth`, except for those that you give yourself.
    """

    network: str = "10gbe"
    """A preset for the network between the hosts."""

    gpu: str = "v100"
    """A preset for each worker's GPU."""

    gpus_per_host: Count = 1
    """How many GPUs, and so how many workers, each host has."""

    hosts: Count | None = None
    """How many hosts there are. By default, there are as many as the run needs."""

    hosts_per_switch: Count = 32
    """How many hosts are joined to each switch."""

    oversubscription: Annotated[Positive, Field(ge=1)] = 1.0
    """How crowded the links between switches are. With 4, they carry a quarter of what hosts could send."""

    hosts_per_site: Count | None = None
    """How many hosts are in each site, such as a data centre. By default, all are in one."""

    site_bandwidth: str | None = None
    """The rate of each site's one link to the others, in each direction. By default it is 1 Gbit/s."""

    site_latency: str | None = None
    """How much longer a message takes if it goes to another site. By default it is 20 ms."""

    mtbf: str | None = None
    """The mean time between failures, anywhere in the run. By default, nothing fails."""

    jitter: Annotated[NonNegative, Field(le=1)] = 0.0
    """How much each rank's computing time varies from step to step. With 0.05, it varies by about 5%."""

    unfairness: Annotated[NonNegative, Field(le=2)] = 0.0
    """How unequally connections share a link, as in TCP. It is the spread of their shares' logarithms."""

    slow_hosts: dict[Index, Positive] = Field(default_factory=dict)
    """Hosts that compute slowly. With `{2: 1.5}`, host 2 takes 1.5 times as long."""

    slow_links: dict[Index | tuple[Index, Index], Positive] = Field(default_factory=dict)
    """Links that are slow.

    `{2: 10}` makes the network card of host 2 ten times slower, and `{(0, 3): 10}` does that to the path
    between hosts 0 and 3.
    """

    # Each of these replaces a preset's figure.
    bandwidth: str | None = None
    """The rate of all of a host's network cards together."""

    link_efficiency: Annotated[Positive, Field(le=1)] | None = None
    """The share of `bandwidth` that carries your data, and not the network's own headers."""

    latency: str | None = None
    """The time that a message takes to reach another host, however small it is."""

    message_cost: str | None = None
    """The time that a rank takes to issue a message."""

    curve: tuple[tuple[Index, Positive], ...] = ()
    """Measured times of a lone message between hosts, as pairs of `(bytes, seconds)`.

    Without it, the time grows in a straight line with the size.
    """

    bus_bandwidth: str | None = None
    """If you give it, all of a host's GPUs share one bus of this rate."""

    bus_curve: tuple[tuple[Index, Positive], ...] = ()
    """Measured times of a message on that bus, as pairs of `(bytes, seconds)`."""

    server_bandwidth: str | None = None
    """The rate at which a parameter server reads and writes its memory."""

    memory: str | None = None
    """The memory of each GPU. By default, a job may use 96% of the preset's.

    A job that needs more raises `OutOfMemory`.
    """

    memory_bandwidth: str | None = None
    """The rate at which a GPU reads and writes its memory."""

    tflops: Positive | None = None
    """One rate for all arithmetic, whatever its shape and precision, in 10¹² operations a second."""

    launch_time: str | None = None
    """The whole cost of starting one kernel on a GPU. Give a short one to imitate CUDA graphs."""

    storage_bandwidth: str | None = None
    """The rate at which each rank writes its part of a checkpoint. By default it is 1 GB/s."""

    restart_time: str | None = None
    """The time that the workers take to regroup after a failure. By default it is 1 s."""

    @field_validator("machine", "network", "gpu", mode="before")
    @classmethod
    def _any_case(cls, value: Any) -> Any:
        return value.lower() if isinstance(value, str) else value

    @field_validator(
        "bandwidth",
        "bus_bandwidth",
        "server_bandwidth",
        "memory_bandwidth",
        "storage_bandwidth",
        "site_bandwidth",
        mode="before",
    )
    @classmethod
    def _is_a_bandwidth(cls, value: Any) -> Any:
        if value is not None:
            units.bytes_per_second(value)
        return value

    @field_validator("memory", mode="before")
    @classmethod
    def _is_a_size(cls, value: Any) -> Any:
        if value is not None:
            units.size_in_bytes(value)
        return value

    @field_validator(
        "latency", "site_latency", "message_cost", "launch_time", "restart_time", "mtbf", mode="before"
    )
    @classmethod
    def _is_a_time(cls, value: Any) -> Any:
        if value is not None:
            units.seconds(value)
        return value

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        check_choice("network", self.network, presets.NETWORKS)
        check_choice("gpu", self.gpu, presets.GPUS)
        if self.machine is not None:
            check_choice("machine", self.machine, presets.MACHINES)
            self._fill_in(presets.MACHINES[self.machine])
        if self.mtbf is not None and units.seconds(self.mtbf) == 0:
            raise ConfigError("mtbf should be above 0. Leave it out for a cluster that never fails.")
        if (self.site_bandwidth or self.site_latency) and not self.hosts_per_site:
            raise ConfigError(
                "site_bandwidth and site_latency need hosts_per_site, to say where a site ends."
            )
        for name in ("curve", "bus_curve"):
            if any(left[0] >= right[0] for left, right in pairwise(getattr(self, name))):
                raise ConfigError(f"{name} should list (bytes, seconds) with the sizes rising.")
        return self

    def _fill_in(self, machine: presets.Machine) -> None:
        """These still count as not given, so they follow a change of machine."""
        fields = vars(self)
        for name in {"gpu", "gpus_per_host", "network"} - self.model_fields_set:
            fields[name] = getattr(machine, name)
        if self.bandwidth is None:
            gigabits = machine.cards * presets.NETWORKS[self.network].bits_per_second / 1e9
            fields["bandwidth"] = f"{gigabits:g} Gbit/s"

    def replace(self, **changes: Any) -> "VirtualCluster":
        """Return a copy of this cluster with some arguments changed.

        A new `network` or `machine` drops the figures that you gave for the old one, such as its `bandwidth`.
        """
        stale = {"curve"} if changes.keys() & {"bandwidth", "link_efficiency", "latency"} else set()
        if "network" in changes:
            stale = set(_OF_A_NETWORK)
        if changes.get("machine") not in (None, self.machine):
            stale = {*_OF_A_NETWORK, *_OF_A_HOST}
        if "bus_bandwidth" in changes:
            stale.add("bus_curve")
        if "hosts_per_site" in changes and changes["hosts_per_site"] is None:
            stale |= {"site_bandwidth", "site_latency"}
        kept = {name: value for name, value in self._given().items() if name not in stale}
        return VirtualCluster(**kept | changes)

    @classmethod
    def _from_json(cls, saved: dict[str, Any]) -> "VirtualCluster":
        """From a saved run, where the keys of dicts have become text."""
        slow: dict[str, Any] = {
            name: {literal_eval(key): x for key, x in saved[name].items()}
            for name in ("slow_hosts", "slow_links")
        }
        return cls(**saved | slow)

    def _given(self) -> dict[str, Any]:
        return {name: value for name, value in self if name in self.model_fields_set}

    def __repr__(self) -> str:
        return f"labkit.VirtualCluster({', '.join(f'{name}={x!r}' for name, x in self._given().items())})"

    __str__ = __repr__
