"""Several runs of retraining that differ in their seeds."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
lazy from matplotlib.axes import Axes

from tiderl._base.intervals import MeanEstimate
from tiderl._base.layout import format_columns
from tiderl._base.results import Result, count_note_kinds, to_json_value
from tiderl.core.policy.policy import TablePolicy
from tiderl.performative.diagnosis.convergence import ConvergenceStatus
from tiderl.performative.loop import Retraining, plot_curve

_MAX_NOTES = 3


@dataclass(frozen=True, eq=False, repr=False)
class RetrainingRuns(Result):
    """The means over several runs, with 95% confidence intervals. A metric that any run lacks is omitted."""

    runs: list[Retraining]

    @property
    def policy(self) -> TablePolicy:
        """The policy of the first run."""
        return self.runs[0].policy

    def __repr__(self) -> str:
        return f"RetrainingRuns({len(self.runs)} runs, mostly {self._get_modal_verdict().status})"

    def to_dict(self) -> dict[str, Any]:
        by_seed = self._get_metrics_by_seed()
        verdict = self._get_modal_verdict()
        metrics = {
            "steps": sum(run.steps for run in self.runs),
            "retrainings": self.runs[0].retrainings,
            "verdict": verdict.status,
            "advice": verdict.advice,
            "verdicts": self._count_verdicts(),
            "notes": self._merge_notes(),
            "by_seed": by_seed,
        }
        return to_json_value(
            metrics | {key: None if None in values else np.mean(values) for key, values in by_seed.items()}
        )

    def summary(self) -> str:
        if len(self.runs) == 1:
            return self.runs[0].summary()
        labels = self.runs[0].labels
        estimates = {
            key: MeanEstimate.from_samples(np.array(item))
            for key, item in self._get_metrics_by_seed().items()
            if None not in item
        }
        rows = [(labels[key], f"{item.mean:.5g} ± {item.high - item.mean:.2g}") for key, item in estimates.items()]
        verdict = self._get_modal_verdict()
        steps = sum(run.steps for run in self.runs)
        heading = f"{len(self.runs)} runs of {self.runs[0].rounds:,} rounds, {steps:,} sampled steps"
        verdict_line = f"Verdict ({self._count_verdicts()[verdict.status]} of {len(self.runs)} runs): {verdict}"
        return "\n".join(
            [f"{heading}. Means and 95% intervals:", format_columns(*rows), verdict_line, *self._merge_notes()]
        )

    def plot(self, axes: Axes | None = None, metric: str = "value") -> Axes:
        """Plot the mean of one of the runs' `curves` by round, with its 95% confidence interval."""
        return plot_curve(self.runs, axes, metric)

    def _list_panels(self) -> list[dict[str, Any]]:
        return [panel for panel in self.runs[0]._list_panels() if all(panel in run._list_panels() for run in self.runs)]

    def _get_metrics_by_seed(self) -> dict[str, list[Any]]:
        return {key: [getattr(run, key) for run in self.runs] for key in self.runs[0].labels}

    def _count_verdicts(self) -> Counter[str]:
        return Counter(run.verdict.status for run in self.runs)

    def _get_modal_verdict(self) -> ConvergenceStatus:
        status = self._count_verdicts().most_common(1)[0][0]
        return next(run.verdict for run in self.runs if run.verdict.status == status)

    def _merge_notes(self) -> list[str]:
        kinds = count_note_kinds(note for run in self.runs for note in run.notes)
        return [f"{note} ({count} of {len(self.runs)} runs)" for note, count in kinds.most_common(_MAX_NOTES)]
