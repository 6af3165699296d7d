"""One reason that a run is slower than it might be."""

from dataclasses import dataclass, field

_MOST_GAIN = 1000  # so that a saving of the whole step does not divide by zero

LONG_WAIT = 0.15  # of a step; a shorter wait is not a bottleneck


@dataclass
class Finding:
    bottleneck: str | None  # one of those in docs/diagnosis.md, such as "straggler"
    speedup: float  # what removing it would multiply the throughput by
    sentence: str
    rank: int | None = None  # the worker or server to blame, if it is only one
    phase: str | None = None  # where the time is lost
    notes: list[str] = field(default_factory=list)
    stage: int | None = None  # the stage of a pipeline to blame, or that of the `rank`


def gain(step: float, saving: float) -> float:
    """The speedup from taking `saving` seconds out of a `step`.

    >>> gain(step=0.4, saving=0.2)
    2.0
    """
    return step / max(step - saving, step / _MOST_GAIN)


def about(speedup: float) -> str:
    """A speedup in words, with no more digits than matter.

    >>> about(1.123), about(2.46), about(31.4)
    ('about 1.12x', 'about 2.5x', 'about 31x')
    """
    if speedup >= 10:
        return f"about {speedup:.0f}x"
    if speedup >= 1.25:
        return f"about {speedup:.1f}x"
    return f"about {speedup:.2f}x"
