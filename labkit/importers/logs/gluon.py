"""The lines with which Gluon's examples and GluonCV's scripts end an epoch. Each task has its own."""

import re

from labkit.importers.lines import COUNT, NUMBER, assignments, is_plausible, rank_in, time_in
from labkit.importers.logs.log import Log, Reading, Score

_EPOCH = re.compile(rf"\[Epoch\s+({COUNT})\]\s*(.*)", re.IGNORECASE)
_SPEED = re.compile(rf"speed:\s*({NUMBER})\s*samples/sec")
_SECONDS = re.compile(rf"(?:time|cost):\s*({NUMBER})")
_VOC_MAP = re.compile(rf"\bmAP=({NUMBER})")
_COCO_MAP = re.compile(rf"\s*=({NUMBER})")  # in percent, on the line after its title
_SEGMENTED = re.compile(rf"Epoch ({COUNT}),? validation pixAcc: ({NUMBER}), mIoU: ({NUMBER})")
_SEGMENTING = re.compile(rf"Epoch ({COUNT})(?:,| iteration \d+/\d+:) training loss ({NUMBER})")

_NO_PART_OF_LOSS = re.compile(r"lr|.*acc|(rpn|rcnn)l1loss")  # the last are R-CNN's measures of its boxes
_ACCURACIES = {"top1": "accuracy", "top5": "top_k_accuracy"}


def read_epochs(log: Log, lines: list[str]) -> None:
    speeds = []
    for line in lines:
        if found := _EPOCH.search(line):
            epoch, text = int(found[1]), found[2].lower()
            for stage, metrics in _scores(text).items():
                log.scores.append(Score(stage, metrics, epoch, rank=rank_in(line), time=time_in(line)))
            speeds += _epochs_speed(epoch, text, line)
    log.readings = log.readings or speeds  # an epoch may be too short for a line of its batches
    log.scores += _detection_scores(lines) + _segmentation_scores(lines)


def with_total_loss(metrics: dict[str, float]) -> dict[str, float]:
    """A detector prints the terms of its loss, and trains on their sum.

    >>> with_total_loss({"crossentropy": 2.0, "smoothl1": 0.5, "lr": 0.1})["loss"]
    2.5
    """
    terms = [value for name, value in metrics.items() if not _NO_PART_OF_LOSS.fullmatch(name)]
    return {"loss": sum(terms)} | metrics if terms else metrics


def _scores(text: str) -> dict[str, dict[str, float]]:
    """By stage, the metrics in what follows `[Epoch n]`."""
    metrics = assignments(text)
    timing = {"seconds": float(found[1])} if (found := _SECONDS.search(text)) else {}
    if text.startswith("validation:"):
        return {"validation": _accuracies(metrics)} if metrics else {}
    if text.startswith("training cost:"):
        return {"train": with_total_loss(metrics) | timing}
    if "val" in metrics:  # CIFAR's script has all on one line
        return {"validation": {"accuracy": metrics.pop("val")}, "train": metrics | timing}
    if text.startswith(("train:", "training:")):
        return {"train": metrics}
    return {"train": timing} if timing else {}


def _accuracies(metrics: dict[str, float]) -> dict[str, float]:
    """ImageNet's script prints error rates, and that for videos prints percentages."""
    for top, name in _ACCURACIES.items():
        if f"err-{top}" in metrics:
            metrics[name] = 1 - metrics.pop(f"err-{top}")
        if f"acc-{top}" in metrics:
            metrics[name] = metrics.pop(f"acc-{top}") / 100
    return metrics


def _epochs_speed(epoch: int, text: str, line: str) -> list[Reading]:
    """The whole epoch, as if it were one batch."""
    speed, seconds = _SPEED.match(text), _SECONDS.search(text)
    if not (speed and seconds and is_plausible(samples := float(speed[1]) * float(seconds[1]))):
        return []
    return [Reading(batch=1, epoch=epoch, speed=float(speed[1]), batch_size=samples, rank=rank_in(line))]


def _detection_scores(lines: list[str]) -> list[Score]:
    """A line for each class follows `[Epoch n] Validation:`, and then their mean precision."""
    scores = []
    validated = None
    for before, line in zip(["", *lines], lines, strict=False):
        if found := _EPOCH.search(line):
            validated = int(found[1]) if found[2].lower().startswith("validation:") else None
        elif validated is not None and (precision := _mean_precision(before, line)) is not None:
            scores.append(Score("validation", {"map": precision}, validated))
            validated = None  # that of masks may follow that of boxes
    return scores


def _mean_precision(before: str, line: str) -> float | None:
    if found := _VOC_MAP.search(line):
        return float(found[1])
    if "MeanAP" in before and (found := _COCO_MAP.match(line)):
        return float(found[1]) / 100
    return None


def _segmentation_scores(lines: list[str]) -> list[Score]:
    """A progress bar prints running means, so the last of an epoch is its score."""
    latest = {}
    for line in lines:
        for epoch, loss in _SEGMENTING.findall(line):
            latest["train", int(epoch)] = {"loss": float(loss)}
        for epoch, accuracy, overlap in _SEGMENTED.findall(line):
            latest["validation", int(epoch)] = {"accuracy": float(accuracy), "miou": float(overlap)}
    return [Score(stage, metrics, epoch) for (stage, epoch), metrics in latest.items()]
