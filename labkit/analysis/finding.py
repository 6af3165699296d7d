"""One reason that a run is slower than it might be."""

from dataclasses import dataclass, field

WORTH_SAYING = 1.1  # the least speedup


@dataclass
class Finding:
    bottleneck: str | None
    speedup: float
    sentence: str
    rank: int | None = None
    phase: str | None = None
    notes: list[str] = field(default_factory=list)


def gain(step: float, saving: float) -> float:
    """The speedup from taking `saving` out of a `step`."""
    return step / max(step - saving, step / 1000)


def about(speedup: float) -> str:
    return f"about {speedup:{'.0f' if speedup >= 10 else '.1f' if speedup >= 1.25 else '.2f'}}x"
