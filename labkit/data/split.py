"""What the training loop asks of a set of samples, whatever they are."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

from labkit.device import Array


class Streamed(NamedTuple):
    sample: Any
    ends_epoch: bool


class Split(ABC):
    """The samples to train on, or those to validate on."""

    is_held = False  # in memory, so that there is nothing to gain by reading ahead
    generators: frozenset[str] = frozenset()  # the process's shared random generators that it draws from

    @property
    @abstractmethod
    def length(self) -> int | None:
        """None for a stream, which can only be read in order."""

    @abstractmethod
    def batch(self, rows: Array, entropy: tuple[int, ...] = (0,)) -> Any:
        """The samples with these numbers; of a stream, `rows` holds the samples. `entropy` seeds noise."""

    def identity(self) -> str | None:
        """Equal only for equal samples. None if that cannot be told, as with the user's own code."""
        return None

    def stream(self, seed: int) -> Iterator[Streamed]:
        """A stream's samples, epoch after epoch. Every worker gets the same."""
        raise NotImplementedError
