import pickle

import numpy as np
import polars as pl
import pytest

import tiderl as td


def generate_week(seed, states=("a", "b"), good="stay"):
    random = np.random.default_rng(seed)
    action = random.choice(["stay", "go"], 400)
    columns = {"state": random.choice(states, 400), "action": action, "next_state": random.choice(states, 400)}
    return pl.DataFrame(columns | {"reward": (action == good) * 1.0, "episode": np.arange(400)})


@pytest.mark.parametrize("method", ["pooled", "rr", "drr", "mdrr"])
def test_a_saved_retrainer_goes_on_as_if_it_had_never_stopped(method, tmp_path):
    steady, path = td.Retrainer(0.9, method=method), tmp_path / "state.json"
    td.Retrainer(0.9, method=method).save(path)
    for log in (generate_week(0), generate_week(1, ("c", "b"), "go"), generate_week(2, ("a", "b", "c"), "go")):
        resumed = td.Retrainer.load(path)
        expected, actual = steady.update(log), resumed.update(log)
        resumed.save(path)
        assert actual.policy.probabilities == pytest.approx(expected.policy.probabilities)
    assert actual.policy.probabilities[0, :, actual.policy.actions.index("go")].min() > 0.5


def test_the_retrainer_reports_what_the_data_do_not_cover():
    log = pl.DataFrame({"state": ["a", "a", "b"], "action": ["x", "y", "x"], "reward": [1.0, 0, 0]})
    result = td.Retrainer(0.9).update(log.with_columns(next_state=pl.Series(["a", "b", "c"])))
    assert (result.uncovered_states, result.uncovered_pairs) == (["c"], [("b", "y")])


def test_regularization_selects_newton_and_a_state_keeps_its_solver(tmp_path):
    assert td.Retrainer(0.9).settings["solver"] == "cautious"
    td.Retrainer(0.9, regularization=0.2).save(tmp_path / "state.json")
    update = td.Retrainer.load(tmp_path / "state.json").update(generate_week(0))
    assert (update.lift, update.lift_interval) == (None, None)
    with pytest.raises(td.InputError, match="risk does not apply"):
        td.Retrainer(0.9, regularization=0.2, risk=0.1)


@pytest.mark.parametrize("baseline", [lambda state: "go", {"a": "go", "b": {"go": 1}}], ids=["function", "mapping"])
def test_a_given_baseline_is_stored(baseline, tmp_path):
    retrainer = td.Retrainer(0.5, baseline=baseline, exploration=0)
    retrainer.update(generate_week(0))
    retrainer.save(tmp_path / "state.json")
    update = td.Retrainer.load(tmp_path / "state.json").update(generate_week(1))
    assert update.findings.baseline_value == pytest.approx(0, abs=0.01)
    assert update.lift > 1


def test_a_state_without_data_follows_the_given_baseline():
    update = td.Retrainer(0.9, baseline={"a": "go", "b": "go", "c": "rest"}).update(generate_week(0))
    assert update.policy.distribution("c") == {"go": 0, "stay": 0, "rest": 1}
    assert update.policy.distribution("a")["rest"] == 0


def test_the_policy_stays_until_a_retraining_is_due():
    retrainer = td.Retrainer(0.9, method="drr", delay=2)
    updates = [
        retrainer.update(generate_week(seed, good=good)) for seed, good in enumerate(["stay", "stay", "go", "go"])
    ]
    assert [update.retrained for update in updates] == [False, True, False, True]
    assert updates[2].policy.probabilities == pytest.approx(updates[1].policy.probabilities)
    probabilities = [update.policy.distribution("a")["go"] for update in updates]
    assert probabilities == pytest.approx([0.5, 0.1, 0.1, 0.9], abs=0.11)


def test_undo_and_a_repeated_log_give_the_same_answer_again():
    retrainer = td.Retrainer(0.9)
    retrainer.update(generate_week(0))
    first = retrainer.update(generate_week(1))
    again = retrainer.update(generate_week(1))
    retrainer.undo()
    for update in (again, pickle.loads(pickle.dumps(retrainer.update(generate_week(1))))):
        assert update.lift_interval == pytest.approx(first.lift_interval)
        assert len(update.findings.history) == 2


def test_a_state_that_the_given_baseline_leaves_out_is_named():
    (warning,) = td.Retrainer(0.9, baseline={"a": "go", "bb": "go"}).update(generate_week(0)).findings.warnings
    assert 'no rule for "b"' in warning
