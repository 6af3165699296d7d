"""`Run`: a run that is going, has ended, or has been loaded."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from labkit.analysis import language, summary
from labkit.analysis.goodput import goodput
from labkit.analysis.validity import caveats
from labkit.record.journal import save_run
from labkit.record.stand_ins import rows_of_all_workers
from labkit.record.trace import export_trace
from labkit.runs.handle import RunHandle
from labkit.runs.opening import open_run

if TYPE_CHECKING:
    import pandas as pd

    from labkit.plots.picture import Picture
    from labkit.runs.diagnosis import Diagnosis

_PathLike = str | os.PathLike[str]


class Run(RunHandle):
    """A job that is running or has ended. `train`, `launch`, `torchrun` and `load` each return one.

    You can read its tables while it runs. docs/formats.md#tables describes their columns.
    """

    @property
    def clock(self) -> str:
        """`"measured"` if the run's times were read from a real clock, or `"virtual"` if computed."""
        return self._record.info.clock

    @property
    def throughput(self) -> float:
        """How many samples the whole job trained on in a second.

        It covers the time in which all workers were training. It leaves out the first 10 steps, which are
        slow while the run warms up, or the first quarter of a short run.
        """
        return summary.throughput(self._record)

    @property
    def goodput(self) -> float:
        """The share of the run's time that went into steps that it kept, from 0 to 1.

        The rest was lost to failures and checkpoints.
        """
        return goodput(self._record)

    @property
    def accuracy(self) -> float:
        """The latest accuracy on the whole validation set, from 0 to 1. It is NaN if there is none."""
        return summary.accuracy(self._record)

    @property
    def perplexity(self) -> float:
        """A transformer's perplexity, which is e to the power of its latest validation loss for a token.

        Lower is better. It is NaN for any other model.
        """
        return language.perplexity(self._record)

    @property
    def tokens_per_second(self) -> float:
        """A transformer's `throughput`, multiplied by the tokens in a sample. It is NaN for other models."""
        return language.tokens_per_second(self._record)

    @property
    def mfu(self) -> float:
        """A transformer's model FLOPs utilization: the share of its GPUs' peak speed that it puts to use.

        It is NaN for any other model, and where the peak is not known, as on a real CPU.
        """
        return language.mfu(self._record)

    @property
    def caveats(self) -> list[str]:
        """A sentence for each way in which a virtual run goes beyond what has been validated.

        docs/validation.md lists the published measurements against which the virtual cluster is checked.
        """
        return caveats(self._record.info)

    @property
    def notes(self) -> list[str]:
        """A sentence for each thing that labkit guessed or changed about your data and your model.

        You also get each as a warning when the run starts.
        """
        return list(self._record.info.data.get("notes", []))

    @property
    def weights(self) -> dict[str, Any]:
        """A dict of the final weights and buffers by name, as NumPy arrays.

        Where the replicas differ, it holds their mean. A run that failed or was cut off has the newest
        weights that were whole. The dict is empty while your run is still going.
        """
        if self._driver and self._record.info.live:
            return {}
        return {name: array.copy() for name, array in self._record.weights.items()}

    @property
    def steps(self) -> "pd.DataFrame":
        """A DataFrame with a row for each step of each worker. It omits steps that a failure undid."""
        return self._record.frame("steps")

    @property
    def spans(self) -> "pd.DataFrame":
        """The timeline, as a DataFrame with a row for each phase of work and each transfer."""
        self._check_folder()
        return self._of_all_workers("spans")

    @property
    def epochs(self) -> "pd.DataFrame":
        """A DataFrame with a row for each epoch, which has its mean loss and the accuracy at its end."""
        return self._record.frame("epochs")

    @property
    def updates(self) -> "pd.DataFrame":
        """A DataFrame with a row for each gradient that an asynchronous server applied, in their order."""
        return self._record.frame("updates")

    @property
    def metrics(self) -> "pd.DataFrame":
        """A DataFrame with a row for each number that a rank has logged."""
        return self._of_all_workers("metrics")

    @property
    def memory(self) -> "pd.DataFrame":
        """A DataFrame of the bytes that each worker held, by kind, such as weights or activations.

        A row's count stands until the next row of the same worker and kind. docs/transformers.md#memory says
        what is counted.
        """
        return self._of_all_workers("memory")

    @property
    def peak_memory(self) -> float:
        """The most bytes that any one worker has held at once. It is NaN if memory was not counted."""
        from labkit.record.memory import peak_by_worker

        return float(peak_by_worker(self._record.frame("memory")).max())

    @property
    def output(self) -> str:
        """What a script under `torchrun` has printed so far, with its rank before each line."""
        return "".join(f"{line}\n" for line in list(self._record.output))

    @property
    def results(self) -> list[Any]:
        """What a function under `torchrun` has returned, by rank. These are not saved with the run."""
        return list(self._results)

    @property
    def changes(self) -> "pd.DataFrame":
        """A DataFrame with a row for each setting that changed during the run, with the step and time."""
        import pandas as pd

        rows = []
        for change in self._record.info.changes:
            for setting, value in change["settings"].items():
                rows.append((change["step"], change["time"], setting, value))
        return pd.DataFrame(rows, columns=["step", "time", "setting", "value"])

    @property
    def failures(self) -> "pd.DataFrame":
        """A DataFrame with a row for each failure that the run survived.

        A row gives the cause, and the step and the state from which the run went on.
        docs/failures.md#reading-the-result has an example.
        """
        import pandas as pd

        rows = [
            (each.time, each.step, each.role, each.rank, each.cause, each.went_on_at, each.source)
            for each in self._record.info.failures
        ]
        return pd.DataFrame(rows, columns=["time", "step", "role", "rank", "cause", "went_on_at", "source"])

    def state_dict(self) -> dict[str, Any]:
        """Return the final weights and buffers as PyTorch tensors, for your module's `load_state_dict`."""
        from labkit.pytorch.trained import state_dict

        return state_dict(self.weights, self._record.info.pytorch)

    def predict(self, X: Any, *, scores: bool = False, model: Any = None, collate: Any = None) -> Any:
        """Apply the trained model to the samples `X`.

        A classifier returns a label for each sample, or its raw outputs if `scores` is true. Any other model
        returns its outputs. A saved run holds no code, so after `load` you must give your own `model` or
        `collate` again. docs/pytorch.md#predictions has more.
        """
        from labkit.runs.prediction import predict

        return predict(self, X, model, collate, scores)

    def generate(self, prompt: Any, tokens: int = 50, *, temperature: float = 0.0, seed: int = 0) -> Any:
        """Have a trained transformer add so many `tokens` to the `prompt`, and return the whole.

        The prompt is text or a list of tokens. At `temperature` 0, the model always takes the likeliest
        token. At 1, it draws each token by its probability, and `seed` decides the draws.
        """
        from labkit.runs.generation import Sampling, generate

        return generate(self, prompt, Sampling(tokens=tokens, temperature=temperature, seed=seed))

    def plot(self) -> "Picture":
        """Return a matplotlib figure of throughput, loss and accuracy, with the last steps' timeline."""
        from labkit.plots.figure import figure_of

        return figure_of([self._record])

    def diagnose(self) -> "Diagnosis":
        """Return a `Diagnosis`, which says what limits the run's speed and what removing it would gain.

        You can call this while the run is going.
        """
        from labkit.runs.diagnosis import Diagnosis

        return Diagnosis(self._record)

    def what_if(self, **changes: Any) -> "Run":
        """Predict how fast this job would be with some changes, and return the prediction as a new run.

        `changes` are settings, or arguments of a `VirtualCluster`, as in `run.what_if(workers=16)`.
        docs/diagnosis.md#what-if says how the prediction is made.
        """
        from labkit.runs.what_if import what_if

        return Run._of(what_if(self, changes)).wait()

    def fixes(self) -> "pd.DataFrame":
        """Try the usual remedies with `what_if`, and return a DataFrame of them with the best first."""
        from labkit.runs.what_if import fixes

        return fixes(self)

    def export_trace(self, path: _PathLike) -> Path:
        """Write the timeline to a file in the Chrome trace format, and return its path.

        You can open the file in Perfetto, at https://ui.perfetto.dev.
        """
        path = Path(path).expanduser()
        path.parent.mkdir(parents=True, exist_ok=True)
        export_trace(self._record, path)
        return path

    def save(self, path: _PathLike) -> Path:
        """Write a copy of the run to a new folder, and return its path.

        If the run's own folder has been deleted, the copy is made from what is still in memory.
        """
        path = Path(path).expanduser()
        self._check_folder()
        save_run(self._record, path)
        return path

    def _of_all_workers(self, table: str) -> "pd.DataFrame":
        return self._record.frame(table, rows_of_all_workers(self._record, table))


def load(path: _PathLike) -> Run:
    """Open a saved run, given its folder, and return it as a `Run`.

    `path` may also name another program's traces or log, as docs/other-jobs.md describes.
    """
    return Run._of(open_run(path))
