import html
import re

import numpy as np
import pytest
from operations_models import make_inspection, make_inventory, make_queue

import tiderl as td
from tiderl.core.exact.rules import to_policy
from tiderl.planning.report.figures import draw_policy_map
from tiderl.planning.report.likely_paths import find_likely_paths
from tiderl.planning.report.timeline import compute_timeline
from tiderl.planning.value_table import build_state_columns


@pytest.fixture
def read_report(tmp_path, monkeypatch):
    monkeypatch.setattr("tiderl.planning.report.page._CONTROLLER_EFFORT", 0.05)

    def read_report(plan):
        plan.report(tmp_path / "plan.html")
        page = (tmp_path / "plan.html").read_text(encoding="utf-8")
        assert "<script" not in page
        return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page)).split())

    return read_report


def inspect_every_third_step(step, seen):
    return "repair" if seen == "crack" else "inspect" if step % 3 == 2 else "wait"


def test_the_timeline_agrees_with_simulation():
    model = make_inspection(12)
    timeline = compute_timeline(model, to_policy(model, inspect_every_third_step))
    log = td.rollout(model, inspect_every_third_step, episodes=20_000).log
    counts = np.zeros((12, 3))
    np.add.at(counts, (log["step"], [model.actions.index(action) for action in log["action"]]), 1)
    assert timeline.actions == pytest.approx(counts / 20_000, abs=0.012)
    assert timeline.states.sum(axis=1) == pytest.approx(1)
    assert timeline.states[-1, model.find_state("failed")] == pytest.approx(log["terminated"].sum() / 20_000, abs=0.003)


def test_likely_paths_have_their_closed_form():
    model = make_inspection(5)
    main, branch = find_likely_paths(model, to_policy(model, inspect_every_third_step), 5)
    growth = np.diag([0.92, 0.6, 0.6, 0.6]) + np.diag([0.08, 0.4, 0.4], 1)
    detected = np.linalg.matrix_power(growth, 3)[0] @ (1 - 0.98 * 0.4 ** np.arange(4))
    assert (main.actions, branch.actions, branch.branch_step) == ((0, 0, 1, 0, 0), (0, 0, 1, 2, 0), 3)
    assert (main.probability, branch.probability) == pytest.approx((1 - detected, detected))


def test_the_map_draws_each_action_at_its_state():
    model = make_inventory(8, discount=0.9)
    policy = td.plan(model).policy
    is_reached = np.ones(len(model.states), bool)
    axes = draw_policy_map(model, build_state_columns(model), policy.table, is_reached, ["red"] * 9).axes[0]
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("on_hand", "in_transit")
    assert len(axes.texts) == len(model.states)
    assert all(policy.distribution(text.get_position())[int(text.get_text())] == 1 for text in axes.texts)


def test_a_hidden_state_gets_a_schedule_a_cost_split_and_a_small_controller(read_report):
    plan = td.plan(make_inspection(12), effort=0.2, terminal_values={4: 100})
    text = read_report(plan)
    assert re.search(r"If step \d+ shows crack \(probability [\d.]+%\) repair at step", text)
    assert re.search(rf"terminal values [\d.]+ 0 total {plan.value:.5g}", text)
    assert re.search(r"The best small controller .* period 1, 1 node", text)


def test_a_constrained_plan_shows_its_price_and_its_random_choice(read_report):
    text = read_report(td.plan(make_queue(), criterion="average", constraints=[("state", 1.5)]))
    assert "state 1.5 1.5 0.36245" in text
    assert "In state 1, choose at random: premium 54%, all 46%" in text


def test_names_stay_text(read_report):
    names = ["<script>alert(1)</script>", "$\\bad{$"]
    model = td.Model.from_arrays(np.full((2, 2, 2), 0.5), np.eye(2), states=names, actions=names, horizon=3)
    assert names[0] in read_report(td.plan(model))
