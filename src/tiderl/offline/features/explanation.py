"""Which columns drive a policy's decisions, by permutation importance."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tiderl._base.arrays import Array
from tiderl._base.layout import format_columns
from tiderl.offline.features.action_values import ActionValueModel

_SAMPLE_ROWS = 2000
_MIN_SHARE = 0.01


@dataclass(frozen=True)
class FeatureExplanation:
    """The columns of a feature policy, by their effect on its decisions.

    Attributes:
        important_columns: For each column that drives the decision, its share of the fitted value that is lost when
            each column in turn is shuffled. The largest comes first.
        ignored_columns: The others. They may still predict the reward, but they hardly change the best action.
    """

    important_columns: dict[str, float]
    ignored_columns: tuple[str, ...]

    def __str__(self) -> str:
        rows = [(name, f"{share:.0%}") for name, share in self.important_columns.items()]
        lines = [format_columns(("Column", "Importance"), *rows) if rows else "No column changes the decision."]
        return "\n".join([*lines, *([f"Ignored: {', '.join(self.ignored_columns)}"] if self.ignored_columns else [])])


def explain_decisions(
    names: Sequence[str], models: Sequence[ActionValueModel], bins: Array, allowed: Array, min_loss: float
) -> FeatureExplanation:
    """Measure the loss in the mean Q of `models` when the greedy action is chosen with one column shuffled.

    This is permutation importance (Breiman, 2001) on `bins[column, row]`, among the actions `allowed[row, action]`.
    A column counts as ignored if it loses less than `min_loss` for each decision, or under 1% of all columns' loss.
    """
    random = np.random.default_rng(0)
    rows = random.choice(bins.shape[1], _SAMPLE_ROWS)
    used = sorted(set[int]().union(*(model.columns for model in models)))
    shuffled = np.repeat(bins[:, None, rows], 1 + len(used), axis=1)
    for index, column in enumerate(used, 1):
        shuffled[column, index] = random.permutation(shuffled[column, index])
    values = np.mean([model.predict_values(shuffled.reshape(len(bins), -1)) for model in models], axis=0)
    values = values.reshape(len(values), -1, len(rows))
    choices = np.where(allowed[rows].T[:, None], values, -np.inf).argmax(axis=0)
    chosen = np.take_along_axis(values[:, 0], choices, axis=0)
    losses = (chosen[0] - chosen[1:]).mean(axis=1, dtype=float)
    important = {
        names[used[index]]: float(losses[index] / losses.sum())
        for index in np.argsort(-losses, kind="stable")
        if losses[index] > max(min_loss, _MIN_SHARE * losses.sum())
    }
    return FeatureExplanation(important, tuple(name for name in names if name not in important))
