"""The largest sizes that labkit takes. Past them a run would only fill the memory, so it is refused."""

from labkit.errors import ConfigError

MOST_RANKS = 131_072  # workers, and also servers
MOST_VIRTUAL_RANKS = 16_384
MOST_LAYERS = 10_000
MOST_PASSES = 65_536  # in a step of one worker
MOST_SAMPLES = 2**31 - 1  # in a step of all workers


def check_size(name: str, size: int, limit: int) -> None:
    if size > limit:
        raise ConfigError(f"{name} is {size:,}, and the most that labkit takes is {limit:,}.")
