"""The settings of training, group by group. To add one, add a field here and read it where it matters.

Names that a higher floor defines (stores, models, optimizers) are checked when the run is planned.
"""

import json
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter, field_validator

from labkit.config.about import About, Group
from labkit.config.fault import Fault
from labkit.config.from_text import fraction_or_dataset, name_or_json, name_or_position
from labkit.config.validated import Count, Fraction, Index, NonNegative, Positive

_RATE: TypeAdapter[float] = TypeAdapter(NonNegative)


class ModelSettings(Group):
    title = "Model"

    model: Annotated[
        Any,
        About(
            "The model to train. Give a [built-in name, a `labkit.nn` model or a PyTorch "
            "module](models.md), or a [`Profile`](virtual-cluster.md#profiles) to study speed alone"
        ),
    ] = "mlp"
    loss: Annotated[
        Any,
        About(
            "The [loss function](pytorch.md#losses) for a PyTorch module", default="cross-entropy", flag=False
        ),
    ] = None
    forward: Annotated[
        Any,
        About(
            "A function that takes a PyTorch module and a batch, and returns the loss. Give it in place of "
            "`loss`",
            flag=False,
        ),
    ] = None
    callbacks: Annotated[
        tuple[Any, ...],
        About("[Functions](pytorch.md#callbacks) to call after each step", flag=False),
    ] = ()
    dtype: Annotated[
        Literal["float32", "float16", "bfloat16"],
        About(
            "The [precision](algorithms.md#half-precision) of the forward and backward passes",
            control="precision",
            affects_speed=True,
            affects_layout=True,
        ),
    ] = "float32"
    tf32: Annotated[
        bool,
        About(
            "On a real GPU, let float32 matrix products use [tensor cores](gpus.md#speed), which keep only "
            "11 significant bits"
        ),
    ] = False

    @field_validator("callbacks", mode="before")
    @classmethod
    def _none_one_or_many_callbacks(cls, value: Any) -> Any:
        if value is None:
            return ()
        return (value,) if callable(value) else value


class DataSettings(Group):
    title = "Data"

    dataset: Annotated[
        Any,
        About(
            "The data to train on. Give [a name, a path or arrays `(X, y)`](data.md), or [anything that "
            "PyTorch can load](pytorch.md#data)",
            needs_data=True,
        ),
    ] = "digits"
    collate: Annotated[
        Any,
        About(
            "A function that turns a list of samples into a batch, for a PyTorch module",
            "PyTorch's",
            flag=False,
        ),
    ] = None
    label: Annotated[
        str | int | None,
        About(
            "The name or position of the column to predict, if the data is a table",
            default="found if it is clear",
            from_text=name_or_position,
        ),
    ] = None
    scale_features: Annotated[
        bool,
        About(
            "Whether labkit may [rescale the features](data.md#labels-and-scaling) to a size that trains well"
        ),
    ] = True
    validation: Annotated[
        Any,
        About(
            "The samples on which accuracy is measured. Give a dataset, or the fraction of `dataset` to "
            "hold out. The same samples are held out whatever the seed",
            default="the set's test part, else 0.2",
            from_text=fraction_or_dataset,
        ),
    ] = None
    top_k: Annotated[
        Count, About("How many of the model's best guesses count in the column `top_k_accuracy`")
    ] = 5


class DurationSettings(Group):
    title = "Duration"

    epochs: Annotated[
        Count | None,
        About(
            "End after this many passes over the data", default="20, if no limit is given", control="epochs"
        ),
    ] = None
    steps: Annotated[
        Count | None,
        About(
            "End after this many steps of each worker",
            default="none; 10 for a `Profile` with no limit",
            control="steps",
        ),
    ] = None
    max_seconds: Annotated[
        Positive | None, About("End after this many seconds. On a virtual cluster, they are virtual seconds")
    ] = None
    checkpoint_every: Annotated[
        Count | None,
        About(
            "Save a [checkpoint](checkpoints.md) after every so many steps. One is always saved at the end",
            default="none; with `restarts`, as often as is cheap",
            control="checkpoint every",
            affects_speed=True,
        ),
    ] = None
    changes: Annotated[
        tuple[dict[str, Any], ...],
        About(
            "Changes to make during the run, as `run.set` would. Each has a `step` or `seconds` that says "
            'when, as in `[{"step": 50, "lr": 0.01}]`',
            from_text=json.loads,
        ),
    ] = ()
    resume: Annotated[
        str | None, About("An earlier run to continue from its checkpoint, or that run's folder")
    ] = None


class FailureSettings(Group):
    title = "Failures"

    restarts: Annotated[
        Index,
        About("How many [failures](failures.md) the run may survive", control="restarts", affects_speed=True),
    ] = 0
    min_workers: Annotated[
        Count | None,
        About(
            "The fewest workers with which the run may go on, if a lost one cannot be replaced",
            default="`workers`; 1 for an async store",
            control="fewest workers",
        ),
    ] = None
    faults: Annotated[
        tuple[Fault, ...],
        About(
            'Failures to cause on purpose, as in `[labkit.Fault(rank=1, step=20, kind="kill")]`',
            flag=False,  # its flag may be repeated, so the command adds that itself
        ),
    ] = ()

    @field_validator("faults", mode="before")
    @classmethod
    def _none_one_or_many_faults(cls, value: Any) -> Any:
        if value is None:
            return ()
        return (value,) if isinstance(value, Fault | dict) else value


class BatchSettings(Group):
    title = "Batch"

    batch_size: Annotated[
        Count,
        About(
            "How many samples one worker, or one pipeline, takes in each forward pass",
            live=True,
            affects_speed=True,
        ),
    ] = 32
    global_batch_size: Annotated[
        Count,
        About(
            "How many samples all workers together take in a step. Give it in place of `batch_size`. It may "
            "not be larger than the dataset",
            default="`batch_size` * replicas * `accumulate`",
            live=True,
        ),
    ] = 64
    accumulate: Annotated[
        Count,
        About(
            "How many [micro-batches](glossary.md#micro-batch) go forward and backward before each update "
            "of the weights",
            control="accumulate",
            affects_speed=True,
        ),
    ] = 1


class ParallelSettings(Group):
    title = "Cutting the model"

    tensor_parallel: Annotated[
        Count,
        About(
            "How many workers [share each layer](transformers.md#tensor-parallelism) of a transformer",
            control="tensor parallel",
            affects_speed=True,
            affects_layout=True,
        ),
    ] = 1
    sequence_parallel: Annotated[
        bool,
        About(
            "Whether the workers that share a layer also divide the tokens among them between its matrix "
            "products, which saves memory",
            control="sequence parallel",
            affects_speed=True,
        ),
    ] = False
    pipeline_parallel: Annotated[
        Count,
        About(
            "How many stages the model is cut into, as a [pipeline](transformers.md#pipelines)",
            control="stages",
            affects_speed=True,
            affects_layout=True,
        ),
    ] = 1
    schedule: Annotated[
        Any,
        About(
            "The order in which a stage makes its forward and backward passes. Give a name, or [your own "
            "generator](transformers.md#your-own-schedule)",
            control="schedule",
            affects_speed=True,
        ),
    ] = "1f1b"
    virtual_stages: Annotated[
        Count,
        About(
            "How many separate chunks of the model each stage holds, under the schedule `interleaved`",
            control="chunks a stage",
            affects_speed=True,
            affects_layout=True,
        ),
    ] = 1
    balance_stages: Annotated[
        bool,
        About(
            "Give the stages equal amounts of arithmetic, and not equal numbers of layers",
            control="balance stages",
            affects_speed=True,
            affects_layout=True,
        ),
    ] = False
    recompute: Annotated[
        Literal["selective", "full"] | None,
        About(
            "Save memory by [computing activations again](transformers.md#recomputing-activations) in the "
            "backward pass. `selective` does that for attention's weights, and `full` for whole layers",
            control="recompute",
            affects_speed=True,
        ),
    ] = None

    @field_validator("recompute", mode="before")
    @classmethod
    def _none_by_name(cls, value: Any) -> Any:
        return None if value == "none" or value is False else value


class UpdateSettings(Group):
    title = "Updates"

    optimizer: Annotated[
        Any,
        About(
            "The rule that updates the weights. Give a name, or a function that [makes a PyTorch "
            "optimizer](pytorch.md#optimizers)",
            control="optimizer",
            affects_speed=True,
        ),
    ] = "sgd"
    lr: Annotated[
        Any,
        About(
            "The learning rate. Give a number, or a function that takes the epochs gone by, as a float, and "
            "returns the rate",
            default="0.03, or your optimizer's own",
            from_text=float,
            live=True,
            needs_data=True,
        ),
    ] = 0.03
    momentum: Annotated[
        Fraction,
        About(
            "How much of the last update carries over into the next. For Adam, this is beta 1",
            control="momentum",
            needs_data=True,
        ),
    ] = 0.9
    lamda: Annotated[
        NonNegative,
        About(
            "How strongly the optimizer `dcasgd` corrects a stale gradient. The default is MXNet's. labkit "
            "divides gradients by the global batch, so try 1,000",
            control="DC-ASGD λ",
            needs_data=True,
        ),
    ] = 0.04
    wd: Annotated[
        NonNegative,
        About(
            "The weight decay, which pulls every weight towards zero", control="weight decay", needs_data=True
        ),
    ] = 0.0
    clip_norm: Annotated[
        Positive | None,
        About(
            "Scale the summed gradient down if its norm is larger than this. An asynchronous store does "
            "that to each push. The whole model then goes as one bucket, so nothing overlaps",
            control="clip norm",
            affects_speed=True,
            affects_layout=True,
        ),
    ] = None
    lr_epochs: Annotated[tuple[Positive, ...], About("The epochs at which the learning rate drops")] = ()
    lr_factor: Annotated[Positive, About("What the learning rate is multiplied by at each drop")] = 0.1
    warmup_epochs: Annotated[
        NonNegative,
        About(
            "For this many epochs, the learning rate rises in a straight line from zero",
            control="warm-up",
            needs_data=True,
        ),
    ] = 0.0
    lr_scaling: Annotated[
        Literal["linear", "sqrt"] | None,
        About(
            "Raise the learning rate for a larger batch. It is multiplied by the number of replicas times "
            "`accumulate`, or by the square root of that",
            control="lr scaling",
            needs_data=True,
        ),
    ] = None

    @field_validator("lr")
    @classmethod
    def _rate_or_function(cls, value: Any) -> Any:
        if callable(value) or value is None:
            return value
        try:
            return _RATE.validate_python(value)
        except ValueError:
            raise ValueError("it should be a number from 0 up, or a function of the epoch") from None

    @field_validator("lr_epochs", mode="before")
    @classmethod
    def _none_one_or_many_epochs(cls, value: Any) -> Any:
        if value is None:
            return ()
        return (value,) if isinstance(value, int | float) else value


class ExchangeSettings(Group):
    """A store lists, among its traits, those of these that only some stores read."""

    title = "Exchange"

    kvstore: Annotated[
        Any,
        About(
            "The way in which workers combine their gradients. Give the name of a "
            "[store](algorithms.md#stores), or your own `labkit.Strategy` or `labkit.ServerPolicy`",
            affects_speed=True,
            affects_layout=True,
        ),
    ] = "dist_sync"
    overlap: Annotated[
        bool,
        About(
            "Send each bucket of gradients as soon as it is complete, while the backward pass goes on",
            control="overlap",
            affects_speed=True,
        ),
    ] = True
    priority: Annotated[
        bool,
        About(
            "Send the first layers' gradients first, in slices of at most a million values, and start the "
            "next forward pass as soon as those layers are back. This needs a store with servers",
            control="priority",
            affects_speed=True,
            affects_layout=True,
        ),
    ] = False
    bucket_mb: Annotated[
        NonNegative,
        About(
            "The most megabytes of gradients that are sent together, as one bucket. A layer is never split, "
            "so 0 gives each layer a bucket of its own",
            control="bucket (MB)",
            affects_speed=True,
            affects_layout=True,
        ),
    ] = 25.0
    placement: Annotated[
        Literal["balanced", "hashed"],
        About(
            "How the weights are shared out among the servers. `hashed` is MXNet's rule, and can leave one "
            "server with far more work than the rest",
            control="placement",
            affects_speed=True,
            affects_layout=True,
        ),
    ] = "balanced"
    algorithm: Annotated[
        Any,
        About(
            "The [allreduce algorithm](algorithms.md#collectives), as a name or as your own function. The "
            "stores `allreduce`, `local_sgd`, `diloco` and `elastic` use it. "
            "You cannot combine it with `compression`",
            control="algorithm",
            affects_speed=True,
        ),
    ] = "auto"
    compression: Annotated[
        Any,
        About(
            "How to [compress](algorithms.md#compression) gradients before they are sent. Give a name, a "
            'dict such as `{"type": "topk", "ratio": 0.05}`, or a `labkit.Compressor`',
            from_text=name_or_json,
            control="compression",
            affects_speed=True,
            affects_layout=True,
        ),
    ] = None
    max_lag: Annotated[
        Index,
        About(
            "How many steps a worker may get ahead of the slowest, in the store `dist_ssp`",
            control="max lag",
            affects_speed=True,
        ),
    ] = 2
    backup_workers: Annotated[
        Index,
        About(
            "How many of the slowest workers the store `dist_sync` [does not wait "
            "for](servers.md#backup-workers) in each step",
            control="backup workers",
            affects_speed=True,
            affects_layout=True,
        ),
    ] = 0
    local_steps: Annotated[
        Count,
        About(
            "How many steps each worker takes on its own before the workers average, in the stores "
            "`local_sgd`, `diloco` and `elastic`",
            control="local steps",
            affects_speed=True,
        ),
    ] = 4
    outer_lr: Annotated[
        Positive,
        About(
            "The learning rate of the outer step, which the store `diloco` takes each time the workers "
            "average",
            control="outer rate",
            needs_data=True,
        ),
    ] = 0.7
    outer_momentum: Annotated[
        Fraction, About("The momentum of `diloco`'s outer step", control="outer momentum", needs_data=True)
    ] = 0.9
    moving_rate: Annotated[
        Annotated[float, Field(gt=0, le=1)],
        About(
            "How far the store `elastic` moves its central copy of the weights towards the workers' mean",
            control="moving rate",
            needs_data=True,
        ),
    ] = 0.9
    shard_size: Annotated[
        Count | None,
        About(
            "How many replicas [share one copy](transformers.md#sharding) of the state, in the stores "
            "`zero2` and `fsdp`",
            default="all of them",
            control="shard size",
            affects_speed=True,
            affects_layout=True,
        ),
    ] = None
    async_scale: Annotated[
        Literal["global", "local", "staleness"],
        About(
            "Which batch a gradient is divided by in an asynchronous store. `global` is that of all "
            "workers. `local` is the worker's own, as in MXNet, and can ruin training. `staleness` is like "
            "`local`, but [lowers the rate for a stale gradient](servers.md#stale-gradients)",
            control="divide by",
            needs_data=True,
        ),
    ] = "global"
