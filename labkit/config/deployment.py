"""Who runs where: all that a runtime needs to know, and all that `spmd` takes."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from labkit.config.about import About, Group
from labkit.config.fault import Fault
from labkit.config.limits import MOST_RANKS, check_size
from labkit.config.plain import is_plain, to_plain
from labkit.config.straggler import Straggler
from labkit.config.validated import Count, Index, NonNegative, Positive
from labkit.errors import ConfigError

_USUAL_TIMEOUT = 60.0


class Deployment(Group):
    title = "Where"

    workers: Annotated[
        Count,
        About(
            "How many workers train the model. Each has one GPU, or one core",
            live=True,
            affects_speed=True,
            affects_layout=True,
        ),
    ] = 2
    servers: Annotated[
        Index,
        About(
            "How many parameter servers hold the weights. A store without servers ignores this",
            default="1; 0 for `spmd`",
            affects_speed=True,
            affects_layout=True,
        ),
    ] = 0
    colocate: Annotated[
        Literal["auto", True, False],
        About(
            "Whether servers share the Dask workers or hosts on which the workers run. By default, they do "
            "so only if there are no spare ones",
            affects_speed=True,
        ),
    ] = "auto"
    rank_order: Annotated[
        tuple[Index, ...] | None,
        About(
            "The place in the cluster that each rank takes. For example, `[1, 0]` swaps two workers, which "
            "shows whether a slow rank's cause is its machine",
            default="in order",
            affects_speed=True,
        ),
    ] = None
    device: Annotated[Literal["auto", "cpu", "gpu"], About("Whether workers use [GPUs](gpus.md)")] = "auto"
    transport: Annotated[
        Literal["auto", "shm", "tcp", "nccl", "mpi"],
        About(
            "What carries the bytes between ranks. `shm` is shared memory, which needs Linux and a single "
            "host. `mpi` needs [its launcher](clusters.md#launchers)"
        ),
    ] = "auto"
    timeout: Annotated[
        Positive,
        About(
            "The run fails if [nothing happens on any rank](failures.md#slow-or-dead) for this many "
            "seconds. On a virtual cluster, it is the real seconds for which a rank may compute without a "
            "call to `Comm`"
        ),
    ] = _USUAL_TIMEOUT
    queue_timeout: Annotated[
        NonNegative, About("How many seconds the run waits for enough Dask workers to be free")
    ] = 600.0
    stragglers: Annotated[
        tuple[Straggler, ...],
        About(
            'Ranks to slow down on purpose, as in `[labkit.Straggler(rank=0, phase="backward", delay=0.02)]`',
            flag=False,  # its flag may be repeated, so the command adds that itself
            live=True,
            affects_speed=True,
        ),
    ] = ()
    seed: Annotated[
        Index,
        About(
            "The seed for all that is random: the first weights, the order of the samples, dropout, and a "
            "virtual cluster's jitter",
            control="seed",
            affects_speed=True,
        ),
    ] = 0
    name: Annotated[
        str | None,
        Field(min_length=1, max_length=100),
        About("The name of the run, and of its folder", default="the time and the store"),
    ] = None

    @field_validator("stragglers", mode="before")
    @classmethod
    def _none_one_or_many(cls, value: Any) -> Any:
        if value is None:
            return ()
        return (value,) if isinstance(value, Straggler | dict) else value

    @model_validator(mode="after")
    def _ranks_exist(self) -> Self:
        check_size("workers", self.workers, MOST_RANKS)
        check_size("servers", self.servers, MOST_RANKS)
        for straggler in self.stragglers:
            role, count = "worker", self.workers
            if straggler.phase == "update" and self.servers:
                role, count = "server", self.servers
            if straggler.rank >= count:
                raise ConfigError(
                    f"stragglers: there is no {role} {straggler.rank}; choose a rank from 0 to {count - 1}."
                )
        if self.transport == "nccl" and self.device == "cpu":
            raise ConfigError('transport="nccl" joins GPUs, so it cannot be used with device="cpu".')
        if self.rank_order is not None and sorted(self.rank_order) != list(range(self.workers)):
            raise ConfigError(f"rank_order must list each rank from 0 to {self.workers - 1} once.")
        return self

    def timeout_or(self, usual: float) -> float:
        """For a wait that has a usual length of its own, unless the user has chosen a `timeout`."""
        return usual if self.timeout == _USUAL_TIMEOUT else self.timeout

    def to_json(self) -> dict[str, Any]:
        """The settings as plain data. Arrays, functions and models become short descriptions."""
        return {name: to_plain(value) for name, value in self}

    def described(self) -> list[str]:
        """The settings of which `to_json` keeps only a description."""
        return [name for name, value in self if not is_plain(value)]

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        """Settings as saved. They are not checked again, so that a run of any release opens.

        A setting that the run lacks gets its default, and one that this release does not know is left out.
        """
        settings: dict[str, Any] = {}
        for name, value in saved.items():
            if name == "stragglers":
                settings[name] = tuple(Straggler.model_construct(**each) for each in value)
            elif name == "faults":
                settings[name] = tuple(Fault.model_construct(**each) for each in value)
            elif name in cls.model_fields:
                settings[name] = tuple(value) if isinstance(value, list) else value
        return cls.model_construct(**settings)
