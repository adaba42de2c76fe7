"""`update` and `assess` on raw tables, against simulators whose true values are known."""

import json
from datetime import date

import numpy as np
import polars as pl
import pytest

import tiderl as td

COLUMNS = {"features": ["age", "region", "member", "signup", "score_*", "shop"]}


def draw_experiment(row_count=3000, seed=0):
    """One decision for each row. The offer gains 1 under age 40 in the north, and otherwise loses 0.5."""
    random = np.random.default_rng(seed)
    table = pl.DataFrame(
        {
            "age": random.integers(18, 80, row_count),
            "region": random.choice(["north", "south"], row_count),
            "member": random.random(row_count) < 0.5,
            "signup": np.datetime64("2026-01-01") + random.integers(0, 300, row_count),
            "score_a": pl.Series(random.normal(size=row_count)).set(pl.Series(random.random(row_count) < 0.1), None),
            "score_b": random.exponential(size=row_count),
            "shop": [f"s{index}" for index in random.integers(0, 2000, row_count)],
        }
    )
    offer_probabilities = np.where(table["member"], 0.5, 0.25)
    is_offer = random.random(row_count) < offer_probabilities
    gains = np.where((table["age"] < 40) & (table["region"] == "north"), 1, -0.5)
    return table.with_columns(
        action=np.where(is_offer, "offer", "wait"),
        propensity=np.where(is_offer, offer_probabilities, 1 - offer_probabilities),
        reward=random.normal(5 + 2 * table["member"].to_numpy() + gains * is_offer, 0.5),
    )


def choose_best_action(table):
    return np.where((table["age"] < 40) & (table["region"] == "north"), "offer", "wait")


BEST_LIFT = 11 / 62 * 0.625 + 51 / 62 * 0.5 * 0.375


@pytest.fixture(scope="module")
def update():
    return td.Retrainer(0).update(draw_experiment(), COLUMNS)


def test_the_best_rule_is_found_and_explained(update):
    table = draw_experiment(seed=1)
    offers = update.policy.predict_probabilities(table)["offer"].to_numpy()
    assert np.abs(offers - (choose_best_action(table) == "offer")).mean() < 0.02
    assert update.decision == "deploy"
    assert update.lift_interval[0] < BEST_LIFT < update.lift_interval[1]
    assert set(update.findings.important_columns) == {"age", "region"}
    assert set(update.policy.explain().ignored_columns) == {"member", "signup", "score_a", "score_b", "shop"}


ROW = {
    "age": 25,
    "region": "north",
    "member": True,
    "signup": date(2026, 5, 1),
    "score_a": None,
    "score_b": 1.0,
    "shop": "s1",
}


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, 1),
        ({"region": "west"}, 0.5),
        ({"age": 2}, 0.5),
        ({"age": None}, 0.5),
        ({"shop": "new", "signup": date(2030, 1, 1)}, 1),
        ({"age": "25", "member": "true", "signup": "2026-05-01"}, 1),
    ],
)
def test_an_unseen_value_gets_the_baseline_unless_new_values_are_routine(update, change, expected):
    assert update.policy.distribution(ROW | change)["offer"] == pytest.approx(expected, abs=0.04)


def test_a_cell_of_the_wrong_type_is_named(update):
    with pytest.raises(td.InputError, match=r'"age".*"old"'):
        update.policy.distribution(ROW | {"age": "old"})


def test_the_file_gives_the_same_policy_and_a_damaged_one_is_refused(update, tmp_path):
    path, table = tmp_path / "policy.json", draw_experiment(200, seed=2)
    td.save(update.policy, path)
    assert td.load_policy(path).predict_probabilities(table).equals(update.policy.predict_probabilities(table))
    content = json.loads(path.read_text())
    content["features"][0]["edges"].pop()
    path.write_text(json.dumps(content))
    with pytest.raises(td.InputError, match="one value for each bin"):
        td.load_policy(path)


def test_the_unit_of_the_reward_does_not_matter(update):
    log = draw_experiment()
    scaled = td.Retrainer(0).update(log.with_columns(pl.col("reward") * 1e-6), COLUMNS)
    assert scaled.lift_interval == pytest.approx(np.multiply(update.lift_interval, 1e-6), rel=1e-3)
    assert scaled.policy.predict_array(log) == pytest.approx(update.policy.predict_array(log), abs=0.01)


@pytest.mark.parametrize(
    "leak",
    [
        pl.when(pl.col("action") == "offer").then(pl.col("score_b")),
        pl.col("action") + " mail",
        pl.col("score_b") + (pl.col("action") == "offer"),
    ],
)
def test_a_column_that_follows_the_action_is_refused_by_name(leak):
    with pytest.raises(td.InputError, match=r'does not balance "score_leak" across'):
        td.Retrainer(0).update(draw_experiment().with_columns(score_leak=leak), COLUMNS)


def test_an_action_without_support_is_no_leak_and_is_not_chosen():
    is_closed = pl.col("age") < 30
    log = draw_experiment(6000).filter(~is_closed | (pl.col("action") == "wait"))
    log = log.with_columns(propensity=pl.when(is_closed).then(1).otherwise("propensity"))
    policy = td.Retrainer(0).update(log, COLUMNS).policy
    assert policy.distribution(ROW)["offer"] == 0
    assert policy.distribution(ROW | {"age": 35})["offer"] > 0.9
    assert td.assess(log, lambda table: "offer", 0, COLUMNS).support < 0.9


@pytest.mark.parametrize("is_logged", [True, False])
def test_assess_takes_a_policy_or_a_function_of_the_table(update, is_logged):
    log = draw_experiment(seed=3).drop([] if is_logged else "propensity")
    for result in (td.assess(log, update.policy, 0), td.assess(log, choose_best_action, 0, COLUMNS)):
        assert result.lift == pytest.approx(BEST_LIFT, abs=0.04)


def test_a_function_with_an_unknown_action_is_refused():
    with pytest.raises(td.InputError, match="takes the action 'call'"):
        td.assess(draw_experiment(100), lambda table: pl.lit("call"), 0, COLUMNS)


def test_features_beside_a_state_remove_confounding():
    # Members get more offers and pay more, so offers look good in the south unless membership is allowed for.
    log = draw_experiment().drop("propensity").filter(region="south")
    columns = {"state": "region", "features": ["member"]}
    result = td.assess(log, {"south": "offer"}, 0, columns)
    assert result.lift_interval[0] < -0.5 * 0.625 < result.lift_interval[1] < -0.2
    assert td.Retrainer(0).update(draw_experiment(), columns).policy.input_columns == ("region",)


@pytest.mark.parametrize("row_count", [1, 2, 10])
def test_a_tiny_log_keeps_the_baseline(row_count):
    assert td.Retrainer(0).update(draw_experiment(row_count), COLUMNS).decision == "keep"


def test_an_action_that_pays_only_through_the_next_row_is_found():
    # Investing costs 1 and gives the next row a stock of 1, which pays `size`. So it is best where 0.9 · size > 1.
    random = np.random.default_rng(4)
    size, invests = random.uniform(0, 2.2, (400, 1)), random.random((400, 8)) < 0.5
    stock = np.column_stack([np.zeros(400), invests[:, :-1]])
    columns = {"customer": np.arange(400)[:, None], "week": np.arange(8), "size": size, "stock": stock}
    columns |= {"action": np.where(invests, "invest", "wait"), "reward": random.normal(size * stock - invests, 0.2)}
    log = pl.DataFrame({name: np.broadcast_to(values, stock.shape).ravel() for name, values in columns.items()})
    update = td.Retrainer(0.9).update(log, {"features": ["size", "stock"]})
    probabilities = update.policy.predict_probabilities({"size": [0.8, 1.4], "stock": [0, 1]})
    assert probabilities["invest"].to_list() == pytest.approx([0, 1], abs=0.1)
    assert update.lift_interval[0] < np.abs(0.9 * size - 1).mean() / 2 / (1 - 0.9) < update.lift_interval[1]


def test_the_weekly_state_issues_a_policy_from_the_first_week(tiderl):
    business = td.examples.Retention(400)
    options = "--state state.json --discount 0.95 --column features=* --column deployment=week --column terminated=left"
    decisions = []
    for week in range(2):
        business.week(td.load_policy("policy.json") if week else None).write_csv(f"week{week}.csv")
        decisions.append(tiderl(f"update week{week}.csv {options} --save policy.json")["decision"])
    assert decisions[0] == "keep"
    retrainer, table = td.Retrainer.load("state.json"), business.customers
    assert retrainer.policy.input_columns == tuple(business.features)
    assert retrainer.policy.predict_probabilities(table).equals(
        td.load_policy("policy.json").predict_probabilities(table)
    )
    retrainer.undo()
    assert retrainer.deployments == 1


def test_the_simulated_returns_match_the_exact_value():
    business = td.examples.Retention(2000)
    log = pl.concat([business.week() for _ in range(50)]).filter(pl.col("customer") < 2000)
    returns = log.group_by("customer").agg((pl.col("reward") * business.discount ** (pl.col("week") - 1)).sum())
    assert returns["reward"].mean() == pytest.approx(business.value(), rel=0.05)


def test_a_policy_that_steers_towards_a_threshold_is_not_overrated():
    # Output drops by half from a wear of 5. Wear rises by 1 a step, and a repair resets it. The best rule repairs at 4.
    random = np.random.default_rng(5)
    size, wear, weeks = random.uniform(1, 3, 500), random.integers(0, 10, 500), []
    start_wear = wear
    for week in range(8):
        repairs = random.random(500) < 0.25
        reward = random.normal(size * (10 - 5 * (wear >= 5)) - 8 * repairs)
        columns = {"customer": range(500), "week": week, "size": size, "wear": wear, "action": repairs * 1}
        weeks.append(pl.DataFrame(columns | {"reward": reward}))
        wear = np.where(repairs, 0, np.minimum(wear + 1, 9))
    expected, wear = 0, start_wear
    for step in range(200):
        expected += 0.9**step * np.mean(size * (10 - 5 * (wear >= 5)) - 8 * (wear >= 4))
        wear = np.where(wear >= 4, 0, wear + 1)
    columns = {"features": ["size", "wear"], "deployment": "week"}
    result = td.assess(pl.concat(weeks), lambda table: (table["wear"] >= 4).cast(int), 0.9, columns)
    assert result.value == pytest.approx(expected, rel=0.02)
    assert "in step with the policy" not in result.response


@pytest.mark.parametrize("features", [["size"], ["size", "steps_left"]])
def test_episodes_of_a_fixed_length_are_valued_over_that_length(features):
    random = np.random.default_rng(6)
    step, size, action = np.tile(np.arange(4), 300), random.uniform(1, 3, 300).repeat(4), random.integers(0, 2, 1200)
    log = {"customer": np.arange(1200) // 4, "step": step, "steps_left": 3 - step, "size": size, "action": action}
    log |= {"reward": random.normal(size + action, 0.3), "terminated": step == 3}
    result = td.assess(log, lambda table: 1, 1, {"features": features})
    assert result.value_interval[0] < 4 * (size.mean() + 1) < result.value_interval[1] < 14
    assert result.lift_interval[0] < 4 * (1 - action.mean()) < result.lift_interval[1] < 3
