"""Which pieces make a whole state of training. Their labels tell, so only those need ever travel."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from labkit.record.checkpoint import ANYONE, Label


@dataclass(frozen=True)
class Wholeness:
    servers: int
    in_step: bool
    needs_servers: bool  # False if they hold nothing that a next update reads and the workers lack

    def worth_rescuing(self, labels: Collection[Label], workers: int) -> list[Label]:
        """The newest whole state if there is one, and the newest weights if they are newer."""
        whole = self.newest(labels, workers)
        weights = max((label for label in labels if label.kind == "weights"), default=None)
        if weights and all(weights.step > label.step for label in whole):
            return [*whole, weights]
        return whole

    def newest(self, labels: Collection[Label], workers: int) -> list[Label]:
        """The pieces of the newest whole state, or none."""
        by_step = defaultdict(list)
        for label in labels:
            by_step[label.step].append(label)

        for step in sorted(by_step, reverse=True):
            shards = [label for label in by_step[step] if label.kind == "shards"]
            if self.needs_servers and len(shards) < self.servers:
                continue
            # Async workers are never at one step, and their servers know where each of them is.
            of_workers = _of_all_workers(by_step[step], workers) if self.in_step else _newest_of_each(labels)
            if of_workers:
                return of_workers + shards
        return []


def _of_all_workers(labels: list[Label], workers: int) -> list[Label]:
    """One replica, and an "own" piece that stands for each worker. Or none, if any is missing."""
    replicas = [label for label in labels if label.kind == "replica"]
    own = {label.owner: label for label in labels if label.kind == "own"}
    own |= {label.owner: label for label in labels if label.kind == "own" and label.owner == label.holder}
    if replicas and (ANYONE in own or len(own) == workers):
        return [min(replicas), *own.values()]
    return []


def _newest_of_each(labels: Collection[Label]) -> list[Label]:
    replicas = [label for label in labels if label.kind == "replica"]
    own = {label.owner: label for label in sorted(labels) if label.kind == "own"}
    return [max(replicas), *own.values()] if replicas and own else []
