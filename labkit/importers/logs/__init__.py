"""Training logs, which give speeds and losses but no phases.

Each program's format has a small reader, which fills a `log.Log`; `formats` picks the reader. `attempts`
tells a restart from another worker, and `job` makes a run of the logs, with the epochs that `scores` finds.
"""

from labkit.importers.logs.formats import read_log
from labkit.importers.logs.job import join_logs
from labkit.importers.logs.log import Log

__all__ = ["Log", "join_logs", "read_log"]
