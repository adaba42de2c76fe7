"""One self-contained HTML page about a plan. It has no scripts, and fetches nothing."""

import base64
import contextlib
import io
from collections import defaultdict
from dataclasses import replace
from importlib import resources
from itertools import groupby
from statistics import mode
from typing import Any

import jinja2
import numpy as np
from matplotlib.figure import Figure

from tiderl._base import plotting
from tiderl._base.arrays import Array
from tiderl._base.errors import ConvergenceError, InputError
from tiderl._base.files import FilePath, write_text
from tiderl.core.exact.evaluation import compute_occupancy
from tiderl.core.model.model import Model
from tiderl.core.policy.policy import TablePolicy
from tiderl.planning import summary
from tiderl.planning.report import figures
from tiderl.planning.report.likely_paths import LikelyPath, find_likely_paths
from tiderl.planning.report.timeline import Panel, compute_timeline, list_panels
from tiderl.planning.simplification import fit_rule_list, search_small_controllers
from tiderl.planning.solution import PlanSettings, Solution
from tiderl.planning.value_table import build_state_columns

_CONTROLLER_EFFORT = 2.0  # Roughly seconds, to search for a small controller.
_RULE_COUNTS = (1, 3, 8)
_MAX_ACTION_ROWS = 30


def write_plan_report(path: FilePath, plan: summary.PlanLike, settings: PlanSettings, solution: Solution) -> None:
    model: Model = plan.model
    policy = plan.policy.fitted(model)
    timeline = compute_timeline(model, policy)
    columns = build_state_columns(model)
    occupancy = None
    with contextlib.suppress(InputError):  # At discount 1 it is infinite if the policy can idle for ever.
        occupancy = compute_occupancy(model, policy, average=settings.average)
    is_used = timeline.actions.any(axis=0)
    has_map = model.fully_observed and isinstance(policy, TablePolicy) and policy.table.shape[1] == len(model.states)
    if has_map:
        is_used |= np.bincount(policy.table.argmax(axis=2).ravel(), minlength=len(is_used)) > 0
    colors = figures.assign_colors(model, is_used)
    is_reached = timeline.states.any(axis=0) | (occupancy is None or occupancy.any(axis=1))
    panels = list_panels(model, timeline, columns)
    policy_map = figures.draw_policy_map(model, columns, policy.table, is_reached, colors) if has_map else None
    paths = find_likely_paths(model, policy, len(timeline.actions))
    if policy_map is not None and paths[0].probability < 0.01:  # No path is likely, and the map says more.
        paths = []
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    template = environment.from_string(resources.files(__package__).joinpath("plan.html.jinja").read_text("utf-8"))
    page = template.render(
        plan=plan,
        model=model,
        noun=summary.get_value_noun(plan),
        conclusions=summary.list_conclusions(plan),
        policy_text=summary.format_reachable_rules(model, plan.policy) if plan.restricted else None,
        policy_map=_encode_png(policy_map),
        random_choices=_list_random_choices(policy) if plan.constraints else [],
        step_count=len(timeline.actions),
        paths=[_describe_path(model, path, colors) for path in paths],
        action_figure=_encode_png(figures.draw_actions(model, timeline.actions, colors)),
        state_figure=panels and _encode_png(figures.draw_panels(panels)),
        checkpoints=_tabulate_checkpoints(panels, len(timeline.actions)),
        breakdown=occupancy is not None and _split_value(plan, occupancy, colors, settings),
        simpler=not (plan.restricted or plan.constraints) and _find_simpler_policy(model, settings, solution),
    )
    write_text(path, page)


def _encode_png(figure: Figure | None) -> str | None:
    if figure is None:
        return None
    buffer = io.BytesIO()
    plotting.render_figure(figure, buffer, "png")
    return base64.b64encode(buffer.getvalue()).decode()


def _list_random_choices(policy: TablePolicy) -> list[tuple[int | None, str, str]]:
    """The step (None if the policy is stationary), the state and the distribution of each randomised decision."""
    return [
        (phase if policy.period > 1 else None, policy.agent_states[state], policy.describe(phase, state))
        for phase, state in np.argwhere(policy.table.max(axis=2) < 0.995)[:_MAX_ACTION_ROWS].tolist()
    ]


def _describe_path(model: Model, path: LikelyPath, colors: list[str]) -> dict[str, Any]:
    """A path's runs of equal actions, and from its deviation on the steps of each action, the commonest one last."""
    runs = []
    schedule = defaultdict(list)
    first, branch_step = 0, path.branch_step or 0
    for action, steps in groupby(path.actions):
        end = first + len(list(steps))
        runs.append({"action": model.actions[action], "color": colors[action], "first": first, "end": end})
        if end > (first := max(first, branch_step)):
            schedule[action].append(f"{first}" if end == first + 1 else f"{first}–{end - 1}")
        first = end
    commonest = mode(path.actions[branch_step:])
    return path._asdict() | {
        "runs": runs,
        "schedule": [(model.actions[action], steps) for action, steps in schedule.items() if action != commonest],
        "default_action": model.actions[commonest],
        "observations": [model.observations[index] for index in dict.fromkeys(path.observations)],
        "branch_observation": model.observations[path.branch_observation],
    }


def _tabulate_checkpoints(panels: list[Panel], step_count: int) -> dict[str, Any]:
    """The curves' values at a few steps. The last step has a state but no observation."""
    steps = np.unique(np.linspace(0, step_count, 6).round().astype(int))
    rows = [
        (panel.title if index == 0 else "", name, panel.band is None, curve[steps].tolist())
        for panel in panels
        for index, (name, curve) in enumerate(panel.curves.items())
        if len(curve) > step_count
    ]
    return {"steps": steps.tolist(), "rows": rows}


def _split_value(
    plan: summary.PlanLike, occupancy: Array, colors: list[str], settings: PlanSettings
) -> list[dict[str, Any]]:
    """Each action's expected number of uses, and the part of the value that accrues in the steps that take it."""
    model = plan.model
    outcomes = model.table
    rows = outcomes.rows[outcomes.ends]
    ending_rewards = occupancy.ravel()[rows] * (outcomes.weight * model.signed(outcomes.reward))[outcomes.ends]
    totals = np.array(
        [
            occupancy.sum(axis=0),
            (occupancy * model.rewards).sum(axis=0),
            np.bincount(rows % len(model.actions), ending_rewards, len(model.actions)),
        ]
    ).T
    shown = np.sort(np.argsort(-np.abs(totals[:, 1]), kind="stable")[:_MAX_ACTION_ROWS])
    parts = [(model.actions[action], colors[action], *totals[action]) for action in shown]
    parts.append(("other actions", "gray", *np.delete(totals, shown, axis=0).sum(axis=0)))
    if settings.terminal_values is not None:
        parts.append(("terminal values", "gray", None, plan.value - totals[:, 1].sum(), 0))
    keys = ("name", "color", "uses", "amount", "ending_amount")
    return [dict(zip(keys, part, strict=True)) for part in parts if part[2] != 0]


def _find_simpler_policy(model: Model, settings: PlanSettings, solution: Solution) -> dict[str, Any] | None:
    """The best small policy of each size that beats all smaller ones, and the rules of the last of them."""
    candidates = []
    if model.fully_observed:
        for rule_count in _RULE_COUNTS:
            with contextlib.suppress(InputError, ConvergenceError):  # So few rules may have no finite value.
                candidates.append(fit_rule_list(model, settings, solution, rule_count))
    else:
        with contextlib.suppress(InputError, ConvergenceError):
            candidates = search_small_controllers(model, replace(settings, time_limit=None, effort=_CONTROLLER_EFFORT))
    frontier: list[Solution] = []
    for candidate in candidates:
        threshold = frontier[-1].value + 1e-4 * abs(frontier[-1].value) if frontier else -np.inf
        if candidate.value > threshold:
            frontier.append(candidate)
    if not frontier:
        return None
    rows = [
        (summary.describe_size(each.policy), model.signed(each.value), solution.value - each.value) for each in frontier
    ]
    return {"rows": rows, "text": summary.format_reachable_rules(model, frontier[-1].policy)}
