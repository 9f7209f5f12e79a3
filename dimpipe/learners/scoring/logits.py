"""Scores of a classifier's logits: log probabilities, up to a constant for each row.

Logits are models x classes x rows. A class that was never trained on has minus infinity.
"""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.arrays.weights import weighted

EPSILON = float(np.finfo(float).eps)
"""Log loss takes no probability for less than this, as in scikit-learn."""

TEMPERATURES = 8
"""Temperature scaling tries dividing the log likelihoods by 1, 2, 4, ... 128."""

LEAST_TEMPERED_SHARE = 0.01
"""Over a temperature of 1, a class has at least this share of its prior, so that an outlier,
which no temperature tames, cannot outweigh hundreds of rows."""

# A temperature over 1 must gain this log likelihood: a likelihood ratio test at p = 0.001.
_SIGNIFICANT_GAIN = 5.4


def log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max(axis=-2, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-2, keepdims=True))


def log_losses(logits: Array, true: Array) -> Array:
    """Each row's log loss, as models x rows."""
    return -np.maximum(log_softmax(logits)[:, true, np.arange(len(true))], np.log(EPSILON))


def brier_losses(logits: Array, true: Array) -> Array:
    """Each row's Brier loss, as models x rows. It is halved for two classes, as in scikit-learn."""
    errors = np.exp(log_softmax(logits))
    errors[:, true, np.arange(len(true))] -= 1
    return (errors**2).sum(axis=1) / (2 if logits.shape[1] == 2 else 1)


def tempered_log_losses(logits: Array, true: Array, priors: Array, weights: Array | None) -> Array:
    """Summed log losses, as models x temperatures. The priors are not tempered."""
    log_priors = np.log(np.where(priors > 0, priors, 1))[:, None]
    likelihoods = logits - log_priors
    losses = [weighted(log_losses(logits, true), weights).sum(axis=1)]
    most = -np.log(np.maximum(LEAST_TEMPERED_SHARE * priors[true], EPSILON))
    for power in range(1, TEMPERATURES):
        tempered = log_losses(log_priors + likelihoods / 2**power, true)
        losses.append(weighted(np.minimum(tempered, most), weights).sum(axis=1))
    return np.column_stack(losses)


def at_best_temperature(scores: Array, tested: Array) -> Array:
    """Each subset's scores at its best temperature, from subsets x splits x temperatures.

    `tested` is each split's number of test rows.

    A classifier whose model does not suit the columns, such as LDA on sparse counts, is
    overconfident: its log loss on a telling column is worse than on noise. Temperature scaling
    (Guo et al., 2017) mends that. Probabilities that the rows do not reject are left as they are.
    """
    likelihoods = np.einsum("ijk,j->ik", scores, tested)
    rejected = likelihoods.max(axis=1) > likelihoods[:, 0] + _SIGNIFICANT_GAIN
    chosen = np.where(rejected, likelihoods.argmax(axis=1), 0)
    return scores[np.arange(len(scores)), :, chosen]


@dataclass(frozen=True, eq=False)
class _Predictions:
    """Poses as a fitted estimator for scikit-learn's scorers. Its `X` is the predictions."""

    classes_: Array | None

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import Tags, TargetTags

        kind = "regressor" if self.classes_ is None else "classifier"
        return Tags(estimator_type=kind, target_tags=TargetTags(required=True))

    def predict(self, outputs: Array) -> Array:
        return outputs if self.classes_ is None else self.classes_[outputs.argmax(axis=1)]

    def decision_function(self, logits: Array) -> Array:
        logits = np.maximum(logits, -1e300)
        return logits[:, 1] - logits[:, 0] if logits.shape[1] == 2 else logits


class _Probabilities(_Predictions):
    def predict_proba(self, logits: Array) -> Array:
        return np.exp(log_softmax(logits.T)).T


def sklearn_score(
    scoring: str,
    outputs: Array,
    labels: Array,
    classes: Array | None,
    probabilistic: bool,
    weights: Array | None,
) -> float:
    """Any of scikit-learn's scorings, of one model's predicted numbers or classes x rows."""
    model = (_Probabilities if probabilistic else _Predictions)(classes)
    with warnings.catch_warnings(action="ignore"):
        return score_model(scoring, model, outputs.T, labels, weights)


def score_model(scoring: str, model: Any, rows: Any, labels: Array, weights: Array | None) -> float:
    """One of scikit-learn's scorings, of a fitted estimator on these rows."""
    from sklearn import config_context
    from sklearn.metrics import get_scorer

    # The largest error is the same however often a row is repeated.
    plain = weights is None or scoring.endswith("max_error")
    with config_context(enable_metadata_routing=False):
        options = {} if plain else {"sample_weight": weights}
        return float(get_scorer(scoring)(model, rows, labels, **options))
