"""Writing a file so that neither a reader nor a crash ever finds half of it."""

import os
from pathlib import Path

from labkit.record.busy_files import patiently


def write_atomically(path: Path, content: bytes) -> None:
    """Replace `path` whole or not at all."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        patiently(lambda: draft.replace(path))
    finally:
        draft.unlink(missing_ok=True)
