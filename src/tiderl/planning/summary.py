"""The text of `Plan.summary` and of its `repr`."""

from typing import Any

import numpy as np

from tiderl._base.layout import format_columns
from tiderl.core.exact.evaluation import find_reachable_rules
from tiderl.core.model.model import Model
from tiderl.core.policy.graph import GraphPolicy
from tiderl.core.policy.policy import Policy, TablePolicy
from tiderl.core.policy.rule_list import RulePolicy
from tiderl.planning.constraints import format_constraints

PlanLike = Any  # `tiderl.Plan`, which is in a higher layer.


def get_value_noun(plan: PlanLike) -> str:
    """What the plan's values are, such as "estimated average cost"."""
    is_average = plan.criterion == "average"
    noun = "cost" if plan.model.costs else "reward" if is_average else "value"
    return "estimated " * plan.estimated + "average " * is_average + noun


def format_repr(plan: PlanLike) -> str:
    proof = ", best deterministic one proved" if plan.restricted else ", optimal"
    values = f"{get_value_noun(plan)} {plan.value:.6g}, bound {plan.upper_bound:.6g}"
    return f"Plan({describe_size(plan.policy)}, {values}{proof * plan.proved_best_in_class})"


def describe_size(policy: Any) -> str:
    if not isinstance(policy, TablePolicy | GraphPolicy):
        return f"{len(policy.rules):,} rule{'s' * (len(policy.rules) > 1)}"
    nodes = f"{policy.nodes:,} node{'s' * (policy.nodes > 1)}"
    return f"period {policy.period}, {nodes}" if isinstance(policy, TablePolicy) else nodes


def format_summary(plan: PlanLike) -> str:
    blocks = [_format_comparison(plan)] if plan.compared else []
    blocks.append(format_reachable_rules(plan.model, plan.policy) if plan.restricted else str(plan.policy))
    if plan.constraints:
        blocks.append(format_constraints(plan.constraints))
    return "\n\n".join([*blocks, "\n".join(list_conclusions(plan))])


def format_reachable_rules(model: Model, policy: Policy) -> str:
    return policy.text(find_reachable_rules(model, policy)) if isinstance(policy, TablePolicy) else str(policy)


def list_conclusions(plan: PlanLike) -> list[str]:
    """The sentences that give the value and how certain it is."""
    sentences = [_describe_value(plan)]
    if plan.restricted and isinstance(plan.policy, TablePolicy) and np.isfinite(plan.deterministic_value):
        proof = "is proved to have" if plan.proved_best_in_class else "found so far, without a proof, has"
        value = f"{get_value_noun(plan)} {plan.deterministic_value:.6g}"
        sentences.append(f"The best deterministic controller of this size {proof} {value}.")
    if isinstance(plan.policy, RulePolicy) and (state_count := _count_unavailable_choices(plan.model, plan.policy)):
        sentences.append(
            f"In {state_count:,} reachable state{'s' * (state_count > 1)} the rules name an unavailable action. "
            "The value assumes a uniformly random available action there."
        )
    if plan.criterion == "average" and not plan.model.fully_observed:
        sentences.append("The bound is the optimum of an agent that sees the state, so it may be far from attainable.")
    if plan.estimated:
        sentences.append("These figures hold in a model that was estimated from data. The real system may give less.")
    if plan.interrupted:
        sentences.append("The search was interrupted.")
    return sentences


def _count_unavailable_choices(model: Model, policy: RulePolicy) -> int:
    is_unavailable = (policy.to_table(model.spaces).table[0] * ~model.allowed).any(axis=1)
    return int((is_unavailable & find_reachable_rules(model, policy.fitted(model))[0]).sum())


def _format_comparison(plan: PlanLike) -> str:
    header = ("period", "nodes", get_value_noun(plan), "from the optimum", "best deterministic", "proved")
    rows = [
        (
            each.policy.period,
            each.policy.nodes,
            each.value,
            _format_gap(each),
            each.deterministic_value if np.isfinite(each.deterministic_value) else "",
            "yes" if each.proved_best_in_class else "no",
        )
        for each in plan.compared
    ]
    return format_columns(header, *rows)


def _describe_value(plan: PlanLike) -> str:
    unit = " per step" * (plan.criterion == "average")
    value = f"The {'exact ' * (not plan.estimated)}{get_value_noun(plan)} is {plan.value:.6g}{unit}."
    rivals = "policy within the constraints" if plan.constraints else "policy of any kind"
    direction = "below" if plan.model.costs else "above"
    if _format_gap(plan) == "0":
        return f"{value} That is the optimum: no {rivals} gets {direction} it."
    if plan.best_known == plan.value:
        return f"{value} No {rivals} gets {direction} {plan.upper_bound:.6g}, {plan.gap:.3g} away."
    bounds = dict.fromkeys(f"{bound:.6g}" for bound in sorted((plan.best_known, plan.upper_bound)))
    optimum = "between " * (len(bounds) > 1) + " and ".join(bounds)
    return f"{value} The optimum over policies of any kind is {optimum}, so this one is {_format_gap(plan)} away."


def _format_gap(plan: PlanLike) -> str:
    """The distance from the optimum, against both bounds. A distance below the printed precision is 0."""
    gaps = (abs(plan.best_known - plan.value), plan.gap)
    return " to ".join(dict.fromkeys(f"{gap:.3g}" if gap > 1e-6 * abs(plan.value) else "0" for gap in gaps))
