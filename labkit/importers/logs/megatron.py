"""The log of Megatron-LM, and of Megatron-DeepSpeed and GPT-NeoX, which descend from it.

iteration 10/ 500 | elapsed time per iteration (ms): 950.0 | global batch size: 64 | lm loss: 9.1E+00 |
validation loss at iteration 10 | lm loss value: 9.0E+00 | lm loss PPL: 8.1E+03 |
"""

import math
import re

from labkit.importers.lines import COUNT, NUMBER, is_plausible, time_in
from labkit.importers.logs.log import Log, Reading, Score

SOURCE = "Megatron log"
SIGN = re.compile(r"elapsed time per iteration \(m?s\)")
EXPECTED = "'iteration n/ m | elapsed time per iteration (ms): x' with a time above 0"
CUT = re.compile(r"iteration.*[^|\s]\s*\Z")  # a whole line ends with a bar

_ITERATION = re.compile(rf"iteration\s+({COUNT})\s*/\s*\d+\s*\|")
_VALIDATION = re.compile(rf"validation (?:loss|results) at (?:iteration\s+({COUNT})|the end of training)")
_FIELD = re.compile(rf"([a-z][\w/() -]*?)(?::\s*|\s+)({NUMBER})\s*(?:/[\d.\s]+)?(?=\||$)", re.IGNORECASE)
_ARGUMENT = re.compile(rf"\s(world_size|global_num_gpus|batch_size|model_parallel_size) \.{{3,}} ({COUNT})")
_WORLD_SIZE = re.compile(rf"using world size: ({COUNT})")

# Our names for the fields that we keep
_METRICS = {
    "lm loss": "loss",
    "loss": "loss",
    "learning rate": "lr",
    "grad norm": "grad_norm",
    "throughput per gpu (tflop/s/gpu)": "tflops",
    "tflops": "tflops",
}


def read(log: Log, lines: list[str]) -> None:
    log.of_whole_job = True
    log.has_epochs = False
    arguments: dict[str, int] = {}
    for number, line in enumerate(lines, start=1):
        if SIGN.search(line):
            if reading := _reading(line, arguments):
                log.readings.append(reading)
            else:
                log.garbled.append(number)
        elif found := _VALIDATION.search(line):
            log.scores += _validation(line, int(found[1]) if found[1] else math.inf)
        elif found := _WORLD_SIZE.search(line):
            arguments["world_size"] = int(found[1])
        elif (found := _ARGUMENT.search(line)) and "config.py" not in line:  # DeepSpeed's count replicas
            arguments[found[1]] = int(found[2])
    log.workers = arguments.get("world_size", arguments.get("global_num_gpus"))


def _fields(line: str) -> dict[str, float]:
    """
    >>> _fields("host: samples/sec: 8.0 | lm_loss: 2.5E+00 | loss scale 1.0 |")
    {'samples/sec': 8.0, 'lm loss': 2.5, 'loss scale': 1.0}
    """
    return {name.lower().replace("_", " "): float(value) for name, value in _FIELD.findall(line)}


def _reading(line: str, arguments: dict[str, int]) -> Reading | None:
    iteration = _ITERATION.search(line)
    fields = _fields(line)
    milliseconds = fields.get("elapsed time per iteration (ms)", math.nan)
    seconds = fields.get("elapsed time per iteration (s)", milliseconds / 1e3)
    if not (iteration and is_plausible(seconds)):
        return None
    return Reading(
        batch=int(iteration[1]),
        batch_seconds=seconds,
        batch_size=_global_batch_size(fields, seconds, arguments),
        time=time_in(line),
        metrics={ours: fields[theirs] for theirs, ours in _METRICS.items() if theirs in fields},
    )


def _global_batch_size(fields: dict[str, float], seconds: float, arguments: dict[str, int]) -> float | None:
    if "global batch size" in fields:
        size = fields["global batch size"]
    elif "samples/sec" in fields:  # GPT-NeoX
        size = fields["samples/sec"] * seconds
    elif {"batch_size", "world_size"} <= arguments.keys():  # until 2020, a replica's batch was an argument
        replicas = arguments["world_size"] / (arguments.get("model_parallel_size") or 1)
        size = arguments["batch_size"] * replicas
    else:
        return None
    return size if is_plausible(size) else None


def _validation(line: str, iteration: float) -> list[Score]:
    fields = _fields(line)
    loss = fields.get("lm loss value", fields.get("lm loss"))
    is_of_test_set = "test set" in line or "test data" in line
    if loss is None or is_of_test_set:
        return []
    return [Score("validation", {"loss": loss}, batch=iteration, time=time_in(line))]
