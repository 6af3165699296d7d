"""Tells which program wrote a log, and reads it. To add a format, write its reader and list it here."""

import re
from collections.abc import Callable
from typing import NamedTuple

from labkit.errors import DataError
from labkit.importers import nccl_tests
from labkit.importers.files import NothingToRead, TextFile
from labkit.importers.imported import listed
from labkit.importers.lines import plain_lines
from labkit.importers.logs import megatron, speedometer, torchtitan, trainer
from labkit.importers.logs.log import Log

_SHOWN = 120  # characters of a line, in a message


class _Format(NamedTuple):
    source: str
    sign: re.Pattern[str]  # what only such a log holds
    read: Callable[[Log, list[str]], None]  # fills the log from its lines
    cut: re.Pattern[str] | None = None  # a last line that stops short, and whose figures would mislead
    expected: str = ""  # how a line should look, for a message


_FORMATS = [
    _Format(trainer.STATE_SOURCE, trainer.STATE_SIGN, trainer.read_state),
    _Format(megatron.SOURCE, megatron.SIGN, megatron.read, megatron.CUT, megatron.EXPECTED),
    _Format(torchtitan.SOURCE, torchtitan.SIGN, torchtitan.read, torchtitan.CUT, torchtitan.EXPECTED),
    _Format(trainer.PRINTED_SOURCE, trainer.PRINTED_SIGN, trainer.read_printed),
    _Format(speedometer.SOURCE, speedometer.SIGN, speedometer.read, speedometer.CUT, speedometer.EXPECTED),
]


def read_log(file: TextFile) -> Log:
    lines = plain_lines(file.utf8.decode())
    text = "\n".join(lines)
    for log_format in _FORMATS:
        if log_format.sign.search(text):
            log = _read(file, lines, log_format)
            if log.readings or log.scores:
                return log
            raise NothingToRead(file.path, f"looks like a {log.source}, but has no steps or scores")
    if nccl_tests.wrote(text):
        raise NothingToRead(file.path, "is the output of nccl-tests, and no job: give it to labkit.calibrate")
    if not text.strip():
        raise NothingToRead(file.path, "is empty")
    raise NothingToRead(
        file.path,
        "is not a PyTorch trace, an MXNet profile, or a log of MXNet, GluonCV, Megatron, torchtitan or "
        "Hugging Face's Trainer",
    )


def _read(file: TextFile, lines: list[str], log_format: _Format) -> Log:
    name = file.path.name
    log = Log(file.path, log_format.source)
    if file.cut_off or (log_format.cut and log_format.cut.search(lines[-1])):
        log.limits.append(f"{name} is cut off at line {len(lines)}; the lines before it were read.")
        lines = lines[:-1]
    log_format.read(log, lines)

    if log.garbled and not log.readings:
        first = log.garbled[0]
        found = lines[first - 1].strip()[:_SHOWN]
        raise DataError(f"{file.path}, line {first}: expected {log_format.expected}, but found {found!r}.")
    if log.garbled:
        where = "line" if len(log.garbled) == 1 else "lines"
        log.limits.append(f"{name} has no usable figure on {where} {listed(log.garbled)}.")
    return log
