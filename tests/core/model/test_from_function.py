from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from operations_models import Stock, make_inspection, make_inventory
from random_models import make_random_mdp, make_random_pomdp

import tiderl as td


@given(st.integers(0, 10**6), st.booleans(), st.booleans())
def test_a_step_function_gives_the_values_of_the_same_arrays(seed, is_hidden, ends):
    expected = make_random_pomdp(seed, ends=ends) if is_hidden else make_random_mdp(seed, ends=ends)[0]
    table, action_count = expected.table, len(expected.actions)

    def list_outcomes(state, action):
        row = state[1] * action_count + action
        for k in range(*table.offsets[row : row + 2]):
            outcome = (table.weight[k], ("s", int(table.target[k])), table.reward[k], table.ends[k])
            yield (*outcome, int(table.observation[k])) if is_hidden else outcome if outcome[3] else outcome[:3]

    start = {("s", state): probability for state, probability in reversed(list(enumerate(expected.start)))}
    model = td.Model.from_function(list_outcomes, start, action_count, expected.discount)
    assert model.fully_observed != is_hidden
    actual = td.evaluate(model, lambda seen: (seen or 0) % 2 if is_hidden else seen[1] % 2)
    assert actual == pytest.approx(td.evaluate(expected, lambda seen: (seen or 0) % 2))


def test_states_are_sorted_and_actions_depend_on_the_state():
    model = make_inventory(6)
    assert list(model.state_labels) == [Stock(x, y) for x in range(7) for y in range(7 - x)]
    assert (model.state_columns, list(model.action_labels)) == (("on_hand", "in_transit"), list(range(7)))
    assert model.allowed.sum(axis=1).tolist() == [7 - sum(stock) for stock in model.state_labels]


def test_final_and_impossible_states_are_not_expanded():
    def list_outcomes(length, _):
        assert length in (0, 1, 2)
        yield 1 - 0.55 - 0.45, -1, 0
        yield 0, -2, 0
        yield Fraction(1, 2), length + 1, 1
        yield td.Outcome(0.25, "lost", 0, terminated=True)
        yield 0.25, 0, 0, True

    model = td.Model.from_function(list_outcomes, 0, lambda length: ["go"] * (length < 3))
    assert list(model.state_labels) == [0, 1, 2, 3, "lost"]
    assert td.evaluate(model) == pytest.approx(1 / 2 + 1 / 4 + 1 / 8)


def test_an_observation_hides_the_state():
    model = make_inspection(5)
    assert set(model.observations) == {"nothing", "crack", "clear", "None"}
    assert td.evaluate(model, lambda _: "wait") == pytest.approx(500 * 0.08 * 0.4**4)


def test_the_state_limit_stops_an_unbounded_model_while_exploring():
    calls, fractions = [], []

    def list_outcomes(state, _):
        calls.append(state)
        return [(1, state + 1, 0)]

    with pytest.raises(td.InputError, match="more than max_states=20,000 states"):
        td.Model.from_function(list_outcomes, 0, 1, max_states=20_000, progress=fractions.append)
    assert len(calls) == 20_000
    assert fractions[0] == 0 < fractions[-1] < 1


@pytest.mark.parametrize(
    ("outcomes", "message"),
    [
        ([(0.5, 0, 0), (0.4, 1, 0)], 'action "b" from state "1" sum to 0.9, not 1'),
        ([(1.1, 0, 0), (-0.1, 1, 0)], "state 1, action 'b': -0.1 is not a probability"),
        ([(np.nan, 0, 0)], "state 1, action 'b': nan is not a probability"),
        ([(0, 0, 0)], "state 1, action 'b': the probabilities sum to 0"),
        ([(1, 0, np.nan)], 'reward of action "b" from state "1" is nan'),
        ([(1, 0, None)], "state 1, action 'b': expected a number, not None"),
        ([(1, [0, 1], 0)], r"state 1, action 'b': .*hashable next_state.*\[0, 1\]"),
        ([(1, 0)], r"state 1, action 'b': an outcome must be .*got \(1, 0\)"),
        ((1, 0, 0), "state 1, action 'b': an outcome must be"),
        (None, "state 1, action 'b': .*not iterable"),
        ([(1, 0, 0, "alarm")], "terminated must be True or False, not 'alarm'"),
        (ZeroDivisionError("no demand"), r"state 1, action 'b': ZeroDivisionError: no demand \(test_from_function.py"),
    ],
)
def test_errors_name_the_state_and_the_action(outcomes, message):
    def list_outcomes(state, action):
        if (state, action) != (1, "b"):
            return [(1, 1, 0)]
        if isinstance(outcomes, Exception):
            raise outcomes
        return outcomes

    with pytest.raises(td.InputError, match=message):
        td.Model.from_function(list_outcomes, 0, ["a", "b"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"start": [0, 0]}, "start must be a hashable state"),
        ({"start": {0: 0.5}}, "start sums to 0.5"),
        ({"actions": "go"}, "actions must be a list"),
        ({"actions": lambda state: "go"}, "must return a list, not the string 'go'"),
        ({"start": {0: 0.5, 1: 0.5}, "actions": lambda state: range(1 - state)}, '"1" .* an episode can start there'),
        ({"actions": []}, "at least one state and one action"),
        ({"actions": lambda state: 1 / state}, "the actions of state 0: ZeroDivisionError"),
        ({"discount": 2}, "discount must be"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(td.InputError, match=message):
        td.Model.from_function(lambda *_: [(1, 0, 0)], **{"start": 0, "actions": 1} | change)
