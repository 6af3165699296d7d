"""The functions that save, find and load runs, gathered from the modules that define them."""

from labkit.record.atomic_files import write_atomically
from labkit.record.folders import indexes_under, is_run_folder, new_run_folder, saved_runs
from labkit.record.journal import Journal, save_run
from labkit.record.loading import load_run

__all__ = [
    "Journal",
    "indexes_under",
    "is_run_folder",
    "load_run",
    "new_run_folder",
    "save_run",
    "saved_runs",
    "write_atomically",
]
