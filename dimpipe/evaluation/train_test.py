"""The training and test rows of one fold, and what steps make of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from dimpipe.base.step import Step
from dimpipe.data.dataset import Dataset
from dimpipe.learners.target import Target, sample_mask


@dataclass(frozen=True, eq=False)
class TrainTestSplit:
    """Steps are fitted on `train` and applied to both; `with_rows` then holds what they gave."""

    train: Dataset
    test: Dataset
    target: Target | None
    """Of the training rows, and then the test rows."""
    held_out: Dataset | None = None
    """The test rows before any step, if they are to be compared with what comes out."""
    fitted: tuple[Step, ...] = ()
    """The steps that the rows have been through."""

    def with_rows(self, train: Dataset, test: Dataset, steps: Sequence[Step] = ()) -> Self:
        return replace(self, train=train, test=test, fitted=(*self.fitted, *steps))

    def through(self, steps: Sequence[Step]) -> Self:
        return self.with_rows(through(steps, self.train), through(steps, self.test), steps)

    def truncated(self, size: int) -> Self:
        """As if the last step had been fitted at a smaller size; 0 changes nothing."""
        if not size:
            return self
        *earlier, last = self.fitted
        columns = last.leading_columns(size)
        train, test = (side.select_columns(columns) for side in (self.train, self.test))
        return replace(self, train=train, test=test, fitted=(*earlier, last.truncated(size)))

    def at_most(self, rows: int | None, seed: int) -> Self:
        """A sample of each side. Classes keep their shares, so that scores keep their meaning."""
        if rows is None or rows >= max(self.train.shape[0], self.test.shape[0]):
            return self
        training = self.train.shape[0]
        sides = (self.train, slice(training)), (self.test, slice(training, None))
        masks = [
            sample_mask(side.shape[0], self.target and self.target.of_rows(span), rows, seed)
            for side, span in sides
        ]
        target = self.target and self.target.of_rows(np.concatenate(masks))
        return type(self)(self.train.select_rows(masks[0]), self.test.select_rows(masks[1]), target)


def through(steps: Sequence[Step], data: Dataset) -> Dataset:
    for step in steps:
        data = step.transform_dataset(data)
    return data
