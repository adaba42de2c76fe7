"""The default update: link the rows, fit, improve, evaluate, decide, and build the release to store."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tiderl._base.arrays import Array
from tiderl._base.blas import limit_blas_threads
from tiderl._base.errors import format_names
from tiderl.core.learner import Schedule
from tiderl.core.policy.policy import Policy, TablePolicy
from tiderl.data.logged.packing import PackedArrays, encode_json_array
from tiderl.offline import rules
from tiderl.offline.contexts import DecisionContexts
from tiderl.offline.diagnostics import collect_baseline_warnings
from tiderl.offline.fitting import LabeledRows, fit_learner, is_table_rule
from tiderl.offline.improvement import improve_policy
from tiderl.offline.limit_summary import summarize_limits
from tiderl.offline.limited_improvement import improve_within_limits, limit_baseline
from tiderl.offline.presentation.findings import Findings
from tiderl.offline.problem import OfflineProblem
from tiderl.offline.summary import build_findings
from tiderl.offline.tabular.learner import TabularLearner
from tiderl.offline.tabular.segments import summarize_segments
from tiderl.performative.solvers.cautious import Cautious, compute_deployment_weights
from tiderl.performative.weekly.compliance import check_policy_compliance, count_baseline_entries
from tiderl.performative.weekly.holdout_record import PROMISE_KEY, compute_promise, measure_logged_holdout
from tiderl.performative.weekly.state import PolicyRelease, RetrainerState
from tiderl.performative.weekly.track_record import build_track_record
lazy from tiderl.io.policies.native import encode_policy

_STORED_FINDINGS = ("transitions", "lift", "lift_interval", "estimated_value", "value_interval", "keep", "advice")


class CautiousRelease(NamedTuple):
    release: PolicyRelease
    is_covered: Array  # [state, action], among the history's labels: whether the pair has data
    findings: Findings | None  # None until there are data to retrain on
    settings: dict[str, Any]  # the given rules, as a state file holds them


@dataclass(frozen=True)
class CautiousUpdater:
    """Runs the solvers "cautious" and "anticipating" on a retrainer's state.

    Among a release's metrics, `entries` is how many entries the last retraining used, `held` how many there were then,
    and `own` the result of `count_baseline_entries`.
    """

    schedule: Schedule
    solver: Cautious
    discount: float

    @limit_blas_threads()
    def compute_release(self, state: RetrainerState, due: list[int]) -> CautiousRelease:
        """Retrain on the first `due[-1]` entries. If nothing is due, repeat the last retraining with today's labels."""
        history = state.history
        used_count, held_count = _select_entries(state, due)

        # Link the rows, and match the user's rules to their labels.
        sources = {"baseline": self.solver.baseline, "allowed": self.solver.allowed}
        row_baseline = sources.pop("baseline") if is_table_rule(self.solver.baseline, history) else None
        settings = {
            name: rules.tabulate_rule(name, each, history) for name, each in sources.items() if each is not None
        }
        given = {name: rules.parse_rule(name, source, history) for name, source in settings.items()}
        log = LabeledRows.from_history(history, held_count, list(given.values()))
        allowed = given["allowed"].to_array(log.labels) if "allowed" in given else np.full(log.labels.shape, np.nan)
        baseline_count = count_baseline_entries(state, log)
        weights = np.pad(compute_deployment_weights(self.schedule, used_count), (0, max(held_count - used_count, 0)))
        problem = OfflineProblem.from_rows(
            log.rows, self.discount, log.rows.deployment < baseline_count, weights[log.rows.deployment]
        )

        # Fit without each fold. Then improve, evaluate on the held-out folds, and decide.
        limits = self.solver.limits
        contexts = DecisionContexts.from_log(log.rows, log.spaces, limits, log.is_row_policy)
        given_baseline = given.get("baseline", row_baseline)
        learner, evaluator, baseline = fit_learner(problem, log, given_baseline, allowed > 0, contexts.action_mask)
        if learner is not None and not isinstance(learner, TabularLearner):
            contexts = contexts.with_columns(learner.list_used_columns())
        findings = None
        metrics: dict[str, Any] = {"entries": used_count, "held": held_count, "own": baseline_count}
        metrics |= {"transitions": 0, "estimated_value": np.nan, "keep": True}

        if learner is None or evaluator is None:
            policy = limit_baseline(baseline.policy if learner is None else learner.baseline, learner, contexts, limits)
            table = policy.table[0] if isinstance(policy, TablePolicy) else baseline.policy
        else:
            exploration = self.solver.resolve_exploration(used_count)
            improve = partial(
                improve_policy, learner, evaluator, self.solver.risk, exploration, probe=self.solver.probes_response
            )
            holdout = measure_logged_holdout(state, evaluator)
            result = improve_within_limits(learner, improve, contexts, limits, holdout)
            policy, table, improvement = result.policy, result.probabilities, result.improvement
            if isinstance(learner, TabularLearner):
                summary = summarize_segments(learner, table, log.spaces)
            else:  # The one state's probabilities are the action shares, which the compliance checks compare.
                table, summary = result.shares[:1], learner.summarize_policy(table)
            metrics[PROMISE_KEY] = compute_promise(improvement, evaluator)

            # Report.
            warnings = [
                *collect_baseline_warnings(problem, baseline, log.spaces),
                *_check_allowed_table(allowed, table, log),
                *contexts.check_condition_columns(limits),
                *check_policy_compliance(state, log),
            ]
            findings = build_findings(
                improvement,
                evaluator,
                log,
                warnings,
                learner.old_data_weight,
                risk=self.solver.risk,
                transitions=sum(history.entries[index].transition_count for index in np.flatnonzero(weights)),
                history=[],
                holdout=holdout,
                **summary,
                **summarize_limits(result, limits, evaluator.horizon),
            )
            metrics |= {name: getattr(findings, name) for name in _STORED_FINDINGS}
            findings = dataclasses.replace(findings, history=build_track_record(state, evaluator, metrics))

        tables = PackedArrays({"labels": encode_json_array(log.labels), "policy": table} | _pack_policy(policy))
        metrics["forbidden"] = dict(policy.forbidden)
        is_covered = problem.pair_counts[: history.shape[0], : history.shape[1]] > 0
        return CautiousRelease(PolicyRelease(history.deployment_count, tables, metrics), is_covered, findings, settings)


def _pack_policy(policy: Policy) -> dict[str, Array]:
    """Return the arrays from which the policy is rebuilt.

    Tables stay arrays, which are smaller and faster than JSON.
    """
    if not isinstance(policy, TablePolicy) or not isinstance(policy.baseline, TablePolicy):
        return {"encoded_policy": np.frombuffer(encode_policy(policy).encode(), np.uint8)}
    defaults = np.array([policy.default_probabilities, policy.baseline.default_probabilities])
    return {"policy": policy.table[0], "baseline": policy.baseline.table[0], "defaults": defaults}


def _select_entries(state: RetrainerState, due: list[int]) -> tuple[int, int]:
    """Return how many entries to retrain on, and how many to take the baseline and the starts from."""
    history = state.history
    last = state.latest_release
    if not due and last is not None and last.metrics["entries"]:
        return min(last.metrics["entries"], history.usable_entry_count), last.metrics["held"]
    return due[-1] if due else 0, len(history.entries)


def _check_allowed_table(allowed: Array, policy: Array, log: LabeledRows) -> Iterator[str]:
    pairs = [
        f"{', '.join(log.labels.actions[action])} in {', '.join(log.labels.states[state])}"
        for state, action in np.argwhere((allowed == 0) & (policy > 0)).tolist()
    ]
    if pairs:
        yield (
            f"The table of allowed actions says no to {format_names(pairs, 3)}, but it only opens more. "
            "To close an action, use --forbidden."
        )
