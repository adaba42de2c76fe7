"""Run several split–merge runs in parallel, and spend the work on those that can still become the best."""

from collections.abc import Callable

from tiderl._base.parallel import map_seeds
from tiderl._base.progress import Progress, ignore_progress
from tiderl._jit.random_streams import create_generator
from tiderl.data.fitting.split_merge import (
    MAX_TABLE_SIZE,
    MIN_LIKELIHOOD_GAIN,
    SegmentFolds,
    SplitMergeRun,
    compute_score_error,
)

_WORK_PER_TABLE_ENTRY = 1000  # in the M steps of one round
_RETRY_WORK_FRACTION = 0.15  # Below this, the best run may exceed `max_failures`.
_MIN_WORK_FRACTION = 0.03  # Each run gets this much, however low its score.
_STATE_PENALTY = 0.5  # in log-likelihood, when runs are compared


class ModelSearch:
    """The result depends on the seed and on counted work, not on the clock or the number of workers."""

    def __init__(self, folds: SegmentFolds, tied_flags: list[bool], seed: int, workers: int | None) -> None:
        """Create one run for each of `tied_flags`; see `ExpectedCounts`."""
        self.runs = [SplitMergeRun(folds, tied, create_generator(seed, 5, i)) for i, tied in enumerate(tied_flags)]
        self._workers = workers

    @property
    def best_run(self) -> SplitMergeRun:
        """The run with the fewest states among those within one standard error of the best penalised score."""
        scores = {run: run.score - _STATE_PENALTY * run.counts.used_state_count for run in self.runs}
        top = max(scores, key=scores.__getitem__)
        errors = {run: compute_score_error(top.segment_scores, run.segment_scores) for run in self.runs}
        close_runs = [run for run in self.runs if scores[top] - scores[run] <= errors[run]]
        return min(close_runs, key=lambda run: run.counts.used_state_count)

    def set_data(self, folds: SegmentFolds) -> None:
        self._map_runs(self.runs, lambda run: run.set_data(folds))

    def grow_models(self, max_work: float, max_failures: int, progress: Progress = ignore_progress) -> None:
        """Run rounds until every run has `max_failures` consecutive failures, or the work exceeds `max_work`."""
        max_table_size = min(max_work / _WORK_PER_TABLE_ENTRY, MAX_TABLE_SIZE)
        while True:
            work = sum(run.trainer.work for run in self.runs)
            progress(min(work / max_work, 1))
            top_score = max(run.score for run in self.runs)
            active = [
                run
                for run in self.runs
                if (work < max_work or run.trainer.work < max_work / 2 / len(self.runs))
                and run.failure_count < max_failures
                and _is_competitive(run, top_score, max_work)
            ]
            if not active:
                best = self.best_run
                if best.trainer.work >= _RETRY_WORK_FRACTION * max_work or best.failure_count >= 3 * max_failures:
                    return
                active = [best]  # A long-range dependency can take several random splits to find.
            self._map_runs(active, lambda run: run.run_round(max_table_size))

    def resize_models(self, state_count: int, progress: Progress = ignore_progress) -> None:
        self._map_runs(self.runs, lambda run: run.resize_model(state_count), progress)

    def _map_runs(
        self, runs: list[SplitMergeRun], update: Callable[[SplitMergeRun], None], progress: Progress = ignore_progress
    ) -> None:
        def update_run(index: int, report: Progress) -> None:
            runs[index].trainer.check_cancelled = lambda: report(0)
            update(runs[index])
            runs[index].trainer.check_cancelled = lambda: None

        map_seeds(update_run, range(len(runs)), self._workers, progress)


def _is_competitive(run: SplitMergeRun, top_score: float, max_work: float) -> bool:
    has_min_work = run.trainer.work >= _MIN_WORK_FRACTION * max_work
    return not has_min_work or top_score - run.score <= 4 * max(run.last_gain, 0) + MIN_LIKELIHOOD_GAIN
