"""Whether the gradients of a batch's parts add up to that of the whole, and with which weights.

All of data parallelism rests on that. It holds for a mean over samples or tokens. It fails where samples
act on each other, as in a contrastive loss.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from labkit.config.settings import Config
from labkit.errors import ConfigError
from labkit.pytorch.first_batch import FirstBatch
from labkit.pytorch.guesses import SMALL, Guess, by_counts, closest, error_of
from labkit.pytorch.probe import Pass, Probe, steadied
from labkit.pytorch.recipe import Recipe
from labkit.pytorch.terms import OF_LABELS, is_in_graph
from labkit.pytorch.work import Work, is_compiled, is_pytorchs

_MOST_SWAPPED = 1 << 20  # values of a batch's outputs that are worth swapping just to be sure
_NEARLY = (
    "The first batch's parts make its gradient only to within 0.1%. A small term of the loss may "
    "couple samples, and each worker will work it out from its own, as under DDP."
)


class Splitting(NamedTuple):
    recipe: Recipe
    doubt: str = ""  # for the user
    adds_up: bool = True  # the parts' losses do so by themselves


def how_it_splits(work: Work, recipe: Recipe, batch: FirstBatch, config: Config) -> Splitting:
    probe = Probe(work, recipe, batch)
    with steadied(work.module):
        whole, parts, is_steady = _passes(work, probe)
        is_steady = is_steady and not batch.is_random
        if "given" in whole.counts:
            _check_count(whole, parts, batch)
            return Splitting(_counted_by(recipe, ["given"], whole, batch.size))

        if is_steady and whole.gradient.isfinite().all() and whole.gradient.any():
            found = _checked(work, recipe, probe, whole, parts, batch)
        else:
            likeliest = _likeliest(recipe, whole, parts, batch.size)
            doubt = (
                f"The loss could not be checked on the first batch, and is taken for a {likeliest.loss_is}."
            )
            found = Splitting(likeliest, "" if is_steady and _is_one_mean(whole) else doubt)

        # A mask or a term may first show in a later batch. Two ways are exact even then, at a small cost.
        is_certain = _is_one_mean(whole) and not found.doubt
        if is_certain or not found.adds_up or config.accumulate > 1:
            return found
        if _can_swap_outputs(work, probe, whole, found, config):
            return Splitting(replace(recipe, loss_is="of whole batch"))
        if _can_share_means(work, whole, found):
            return Splitting(replace(recipe, loss_is="shared means"), found.doubt)
        return found


def _passes(work: Work, probe: Probe) -> tuple[Pass, list[Pass], bool]:
    """Over the whole batch and over its parts; and whether they can be compared."""

    def whole_twice() -> tuple[Pass, bool]:
        loss, whole = probe.loss(), probe.whole()
        return whole, whole.loss == loss or (math.isnan(loss) and math.isnan(whole.loss))

    whole, is_steady = whole_twice()
    try:
        if not is_steady:  # something other than dropout is random
            work.module.eval()
            whole, is_steady = whole_twice()
        return whole, probe.parts(), is_steady
    except Exception:  # it takes only batches of one size, or only in training mode
        return whole, [], False


def _checked(
    work: Work, recipe: Recipe, probe: Probe, whole: Pass, parts: list[Pass], batch: FirstBatch
) -> Splitting:
    guesses = [*by_counts(whole, parts), Guess("sum", parts, [1, 1])]  # the simplest first
    if _has_users_loss(work) and (joined := probe.joined()):
        guesses.append(Guess("of whole batch", [joined.result], [1]))
    if _has_means_to_share(work, whole):
        shares = [size / batch.size for size in batch.part_sizes]
        guesses.append(Guess("shared means", probe.parts_with_shared_means(), shares))

    fitting, tolerance = closest(probe, whole, guesses)
    if not fitting:
        return Splitting(replace(recipe, loss_is="of one pass"), adds_up=False)
    recipe = replace(recipe, loss_is=fitting[0].loss_is)
    if ways := [guess.way for guess in fitting if guess.way]:
        recipe = _counted_by(recipe, ways, whole, batch.size)
    return Splitting(recipe, _NEARLY if tolerance == SMALL else "", adds_up=recipe.loss_is in ("mean", "sum"))


def _can_swap_outputs(work: Work, probe: Probe, whole: Pass, found: Splitting, config: Config) -> bool:
    may_pad = config.collate is not None  # and so give each pass outputs of another shape
    is_needless = found.recipe.loss_is == "sum" or may_pad
    if not _has_users_loss(work) or (is_needless and not found.doubt):
        return False
    joined = probe.joined()
    if joined is None or joined.values_a_sample * config.global_batch_size > _MOST_SWAPPED:
        return False
    return bool(found.doubt) or error_of(Guess("of whole batch", [joined.result], [1]), whole).is_within(
        SMALL
    )


def _can_share_means(work: Work, whole: Pass, found: Splitting) -> bool:
    """Any means that are no cross-entropies must be over the samples."""
    others = set(whole.ends) - {"cross-entropy"}
    follow_samples = bool(found.doubt) or "samples" in found.recipe.counted_by
    are_harmless = not others or (others <= {"other loss", "mean"} and follow_samples)
    return found.recipe.loss_is == "mean" and _has_means_to_share(work, whole) and are_harmless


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
