"""The newest whole state of a training run, in the caller. Ranks write pieces of it, or leave them behind."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from labkit.record.checkpoint import Checkpoint, Label, Piece
from labkit.record.record import Record
from labkit.training.assembly import Assembly, is_finite
from labkit.training.progress import Place
from labkit.training.wholeness import Wholeness


class NewestState:
    """It gives the record each new checkpoint, and any weights that are newer."""

    def __init__(self, record: Record, assembly: Assembly, wholeness: Wholeness):
        self.checkpoint: Checkpoint | None = None
        self.is_of_this_group = False  # else the checkpoint is older, or there is none
        self.changes_made = 0  # how many live changes had been, by then
        self._record = record
        self._assembly = assembly
        self._wholeness = wholeness
        self._starts: Sequence[Place] = ()
        self._written: dict[Label, Piece] = {}  # by this group, and not yet outdated

    def begin_group(self, starts: Sequence[Place]) -> None:
        self.is_of_this_group = False
        self._starts = starts
        self._written = {}

    def add_written(self, pieces: Sequence[Piece]) -> None:
        self._take_weights(pieces)
        pieces = [piece for piece in pieces if piece.label.kind != "weights"]
        for piece in pieces:  # every worker writes a piece for itself, even if another's would do
            label = piece.label._replace(owner=piece.label.holder)
            self._written[label] = replace(piece, label=label)
        if not any(map(self._may_complete, pieces)):
            return

        wholeness = replace(self._wholeness, needs_servers=True)
        if whole := wholeness.newest(self._written, len(self._starts)):
            self._adopt([self._written[label] for label in whole])
            self._forget_outdated(whole)

    def add_rescued(self, pieces: Sequence[Piece]) -> bool:
        """Whether they were a whole state, and the newest."""
        self._take_weights(pieces)
        by_label = {piece.label: piece for piece in pieces}
        whole = self._wholeness.newest(by_label, len(self._starts))
        return bool(whole) and self._adopt([by_label[label] for label in whole])

    def _may_complete(self, piece: Piece) -> bool:
        """An async checkpoint is the servers' doing. It takes whatever each worker wrote last."""
        is_rank_0s = piece.label.kind == "replica"
        return self._wholeness.in_step or is_rank_0s or piece.label.kind == "shards" or piece.info["final"]

    def _forget_outdated(self, whole: list[Label]) -> None:
        if self._wholeness.in_step:
            self._written = {
                label: piece for label, piece in self._written.items() if label.step > whole[0].step
            }
            return
        steps = {(label.kind, label.holder): label.step for label in whole}
        self._written = {
            label: piece
            for label, piece in self._written.items()
            if label.step >= steps.get((label.kind, label.holder), -1)
        }

    def _adopt(self, pieces: list[Piece]) -> bool:
        checkpoint = self._assembly.join(pieces, self._starts)
        is_older = self.checkpoint is not None and checkpoint.step < self.checkpoint.step
        if is_older or not is_finite(checkpoint):
            return False
        self.checkpoint = checkpoint
        self.changes_made = len(self._record.info.changes)
        self.is_of_this_group = True
        if checkpoint.tensors:  # a `Profile` has nothing to save
            self._record.add_checkpoint(checkpoint)
        return True

    def _take_weights(self, pieces: Iterable[Piece]) -> None:
        for piece in pieces:
            if piece.label.kind == "weights" and piece.label.step > self._record.info.weights_step:
                self._record.weights = {part.name: values for part, values in piece.arrays.items()}
                self._record.info.weights_step = piece.label.step
