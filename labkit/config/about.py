"""What a setting's definition says of it, besides its type and its default."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from pydantic import BaseModel

from labkit.config.validated import Validated


@dataclass(frozen=True)
class About:
    meaning: str  # Markdown, for the manual and for --help
    default: str = ""  # in words, where the value alone would mislead

    flag: bool = True  # whether the command line can express it
    from_text: Callable[[str], Any] | None = None  # reads its flag, where its type does not say how
    control: str = ""  # its label under "More settings" in the dashboard; with none, it has no control there

    live: bool = False  # `Run.set` can change it in a running job
    needs_data: bool = False  # it means nothing to a `Profile`
    affects_speed: bool = False  # so a replay of the run keeps it
    affects_layout: bool = False  # it decides which rank holds which part of a checkpoint's state


class Group(Validated):
    """A few settings that one package reads. That package is handed the group whole."""

    title: ClassVar[str]

    @classmethod
    def within(cls, settings: BaseModel) -> Self:
        """This group's part of a larger set of settings, which has been checked already."""
        return cls.model_construct(**{name: getattr(settings, name) for name in cls.model_fields})
