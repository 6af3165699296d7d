"""How much of this machine's memory a dataset may take."""

import psutil

from labkit.errors import DataError


def check_room(source: object, nbytes: int) -> None:
    """Refuse a file by the size that it claims, before any of it is read."""
    if nbytes > psutil.virtual_memory().total // 2:
        raise DataError(
            f"{source} claims {nbytes / 1e9:.0f} GB of values, more than half this machine's memory."
        )
