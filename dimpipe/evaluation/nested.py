"""A sweep's choice, made again inside one split's training rows.

The sweep scores every candidate on every split anyway. So the nested score needs no further fit on
a split: it is the score there of the candidate that the split's training rows chose.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from dimpipe.base.pipeline import Effort
from dimpipe.errors import DataError, JobError
from dimpipe.evaluation.candidates import Branch, Candidate
from dimpipe.evaluation.fit_tree import Stopwatch, fit_tree
from dimpipe.evaluation.options import Evaluate
from dimpipe.evaluation.results import CandidateResult, choose
from dimpipe.evaluation.scoring import SplitScorer
from dimpipe.evaluation.splits import Splits


@dataclass(frozen=True)
class InnerChoice:
    """The number of the candidate that some training rows chose, and what choosing took."""

    candidate: int
    effort: Effort


@contextmanager
def inside(options: Evaluate, outer: Splits, number: int, seed: int) -> Iterator[Splits]:
    """Splits of one outer split's training rows. An error says that it arose among them."""
    task = outer.target.task if outer.target else options.task
    try:
        with outer.held():
            yield Splits.of(options.inner(task), outer.split(number).train, None, seed)
    except (DataError, JobError) as error:
        where = f"evaluate, for the nested choice among the training rows of fold {number}"
        raise JobError(f"{where}: {error}") from None


def choose_among(
    candidates: list[Candidate],
    tree: list[Branch],
    inner: Splits,
    scorer: SplitScorer,
    parallel: bool,
) -> InnerChoice:
    stopwatch = Stopwatch()
    results = [CandidateResult(candidate, []) for candidate in candidates]
    with inner.held():
        for number, result in fit_tree(tree, inner, scorer.for_splits(inner), parallel):
            results[number].splits.append(result)
    return InnerChoice(results.index(choose(results)), stopwatch.read())
