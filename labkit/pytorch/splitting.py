"""Whether the gradients of a batch's parts add up to that of the whole, and with which weights.

All of data parallelism rests on that. It holds for a mean over samples or tokens. It fails where samples
act on each other, as in a contrastive loss.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from labkit.config.settings import Config
from labkit.errors import ConfigError
from labkit.pytorch.first_batch import FirstBatch
from labkit.pytorch.probe import Pass, Probe, steadied
from labkit.pytorch.recipe import Recipe
from labkit.pytorch.terms import OF_LABELS, is_in_graph
from labkit.pytorch.work import Work, is_compiled, is_pytorchs

_MOST_SWAPPED = 1 << 20  # values of a batch's outputs that are worth swapping just to be sure


class _Error(NamedTuple):
    """Each as a share of the thing's size."""

    gradient: float
    loss: float = math.inf


_ROUNDINGS = (_Error(3e-6), _Error(5e-5))  # in float32
_MOST_ROUNDING = 0.9
_LOSS_ROUNDING = 2e-6
_KINK = _Error(0.02, loss=5e-6)  # rounding can tip a ReLU over, which changes the gradient but not the loss
_SMALL = _Error(1e-3)


class Splitting(NamedTuple):
    recipe: Recipe
    doubt: str = ""  # for the user
    adds_up: bool = True  # the parts' losses do so by themselves


class _Guess(NamedTuple):
    """A way to make the whole batch's loss from these passes."""

    recipe: Recipe
    passes: list[Pass]
    weights: list[float]
    way: str = ""  # of counting, if that is what gave the weights


def how_it_splits(work: Work, recipe: Recipe, batch: FirstBatch, config: Config) -> Splitting:
    probe = Probe(work, recipe, batch)
    with steadied(work.module):
        loss = probe.loss()
        whole = probe.whole()
        try:
            if whole.loss != loss and math.isfinite(loss):  # something else in it is random
                work.module.eval()
                loss, whole = probe.loss(), probe.whole()
            parts = probe.parts()
        except Exception:  # it takes only batches of one size, or only in training mode
            parts = []
        if "given" in whole.counts:
            _check_count(whole, parts, batch)
            return Splitting(_counted_by(recipe, ["given"], whole, batch.size))

        is_same = whole.loss == loss or (math.isnan(loss) and math.isnan(whole.loss))
        is_steady = bool(parts) and is_same and not batch.is_random
        if is_steady and whole.gradient.isfinite().all() and whole.gradient.any():
            guesses = list(_guesses(work, recipe, probe, whole, parts, batch))
            found = _closest(probe, whole, guesses, batch.size) or Splitting(
                replace(recipe, loss_is="of one pass")
            )
        else:
            likeliest = _likeliest(recipe, whole, parts, batch.size)
            doubt = (
                f"The loss could not be checked on the first batch, and is taken to be a {likeliest.loss_is}."
            )
            found = Splitting(likeliest, "" if is_steady and _is_one_mean(whole) else doubt)
        found = found._replace(adds_up=found.recipe.loss_is in ("mean", "sum"))
        return _made_sure(work, recipe, probe, whole, found, config) if config.accumulate == 1 else found


def _guesses(
    work: Work, recipe: Recipe, probe: Probe, whole: Pass, parts: list[Pass], batch: FirstBatch
) -> Iterator[_Guess]:
    """The simplest first."""
    for way in whole.counts:
        counts = [part.counts.get(way, 0) for part in parts]
        yield _Guess(recipe, parts, [count / (sum(counts) or 1) for count in counts], way)
    yield _Guess(replace(recipe, loss_is="sum"), parts, [1, 1])
    if _has_users_loss(work) and (joined := probe.joined()):
        yield _Guess(replace(recipe, loss_is="of whole batch"), [joined[0]], [1])
    if _has_means_to_share(work, whole):
        shares = [size / batch.size for size in batch.part_sizes]
        yield _Guess(replace(recipe, loss_is="shared means"), probe.parts_with_shared_means(), shares)


def _closest(probe: Probe, whole: Pass, guesses: list[_Guess], samples: int) -> Splitting | None:
    errors = [_errors(whole, guess) for guess in guesses]
    for most in _tolerances(probe, whole):
        fitting = [
            guess
            for guess, error in zip(guesses, errors, strict=True)
            if error.gradient <= most.gradient and error.loss <= most.loss
        ]
        if not fitting:
            continue
        ways = [guess.way for guess in fitting if guess.way]
        recipe = _counted_by(fitting[0].recipe, ways, whole, samples) if ways else fitting[0].recipe
        doubt = (
            "The gradients of the first batch's parts add up only to within 0.1%. A small term of the loss "
            "may couple samples, and each worker will work it out from its own, as under DDP."
        )
        return Splitting(recipe, doubt if most == _SMALL else "")
    return None


def _tolerances(probe: Probe, whole: Pass) -> Iterator[_Error]:
    """The tightest first, so that a guess which fits more closely is preferred."""
    yield from _ROUNDINGS
    # Half precision rounds far more, and some trained models magnify it a thousandfold. So measure it.
    rounding = _errors(whole, _Guess(Recipe(), [probe.with_other_rounding()], [1]))
    of_loss = max(rounding.loss, probe.last_bit(), _LOSS_ROUNDING)
    for times in 1, 3, 10:
        yield _Error(min(times * rounding.gradient, _MOST_ROUNDING), times * of_loss)
    yield from (_KINK, _SMALL)


def _errors(whole: Pass, guess: _Guess) -> _Error:
    counted = [(weight, each) for weight, each in zip(guess.weights, guess.passes, strict=True) if weight]
    gradients = [weight * each.gradient for weight, each in counted]
    error = (sum(gradients) - whole.gradient).norm() / sum(gradient.norm() for gradient in gradients)
    loss = sum(weight * each.loss for weight, each in counted)
    return _Error(float(error), abs(loss - whole.loss) / (abs(whole.loss) or 1))


def _made_sure(
    work: Work, recipe: Recipe, probe: Probe, whole: Pass, found: Splitting, config: Config
) -> Splitting:
    """A mask or a term may first show in a later batch. Two ways are exact even then, at a small cost."""
    if found.recipe.loss_is == "of whole batch" or (_is_one_mean(whole) and not found.doubt):
        return found
    if _has_users_loss(work) and (found.recipe.loss_is != "sum" or found.doubt):
        has_one_shape = config.collate is None or found.doubt  # a collate may pad each pass differently
        joined = probe.joined() if has_one_shape else None
        is_small = joined and joined[1] * config.global_batch_size <= _MOST_SWAPPED
        if is_small and found.recipe.loss_is != "of one pass":
            return Splitting(replace(recipe, loss_is="of whole batch"), adds_up=found.adds_up)
    are_all_means = set(whole.ends) <= {"cross-entropy", "other loss", "mean"}
    if found.recipe.loss_is == "mean" and are_all_means and _has_means_to_share(work, whole):
        follows_samples = found.doubt or "samples" in found.recipe.counted_by
        if follows_samples or set(whole.ends) == {"cross-entropy"}:
            return found._replace(recipe=replace(recipe, loss_is="shared means"))
    return found


def _has_users_loss(work: Work) -> bool:
    return work.loss is not None and not is_pytorchs(work.loss)


def _is_one_mean(whole: Pass) -> bool:
    """Then its divisor can be read in every batch."""
    return whole.ends in (["cross-entropy"], ["other loss"])


def _has_means_to_share(work: Work, whole: Pass) -> bool:
    return "cross-entropy" in whole.ends and len(whole.ends) > 1 and not is_compiled(work.module)


def _counted_by(recipe: Recipe, ways: list[str], whole: Pass, samples: int) -> Recipe:
    """The labels stand in for a divisor only if they give the very same number."""
    divisor = whole.counts[ways[0]]
    ways = [way for way in ways if way not in OF_LABELS or whole.counts[way] == divisor]
    if ways == ["samples"]:
        return recipe
    return replace(recipe, counted_by={way: whole.counts[way] / samples or 1.0 for way in ways})


def _check_count(whole: Pass, parts: list[Pass], batch: FirstBatch) -> None:
    """Many a function returns (loss, accuracy)."""
    count = whole.counts["given"]
    of_parts = sum(part.counts["given"] for part in parts)
    adds_up = batch.is_random or not parts or math.isclose(count, of_parts, rel_tol=1e-3)
    is_nothing = count == 0 and whole.loss != 0 and math.isfinite(whole.loss) and not whole.ends[1:]
    if not 0 <= count < math.inf or is_nothing or (count % 1 and not adds_up):
        raise ConfigError(
            f"forward: it should return the loss, or (loss, count), and {count:g} is not the number of terms "
            "in that loss. To record a metric, use a callback."
        )


def _likeliest(recipe: Recipe, whole: Pass, parts: list[Pass], samples: int) -> Recipe:
    """For a loss that is random, or has nothing to count yet. Only its graph and its rough size can tell."""
    for way, count in whole.counts.items():
        is_constant = count and parts and all(part.counts.get(way) == count for part in parts)
        if is_in_graph(way) and not is_constant:
            return _counted_by(
                recipe, [way, *(each for each in OF_LABELS if each in whole.counts)], whole, samples
            )
    total = sum(part.loss for part in parts)
    if parts and abs(total - whole.loss) < abs(total / len(parts) - whole.loss) / 2:
        return replace(recipe, loss_is="sum")
    return recipe
