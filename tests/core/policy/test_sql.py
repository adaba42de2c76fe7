"""`to_sql` gives the probabilities of `predict_probabilities` in each real database."""

import dataclasses
import datetime
import json
from itertools import product

import adbc_driver_postgresql.dbapi
import adbc_driver_sqlite.dbapi
import duckdb
import numpy as np
import polars as pl
import pytest
from postgresql_server import format_address, run_postgresql

import tiderl as td
from tiderl.core.model.spaces import Spaces
from tiderl.core.policy.conditions import parse_condition
from tiderl.core.policy.memory import UnconstrainedEnvironment
from tiderl.core.policy.rule_list import RulePolicy
from tiderl.planning.rule_fitting import fit_rules

TABLE_NAME = 'my "customers"; --'
ACTIONS = ("wait", 'say "hi"', "it's 10% off\\")
LABELS = ["north", "North", "o'brien", 'a"b', "c\\", "ü; DROP TABLE x; --"]
ROW_COUNT = 400


def build_customers():
    random = np.random.default_rng(0)

    def sample_values(values):
        return [[*values, None][index] for index in random.integers(len(values) + 1, size=ROW_COUNT)]

    return pl.DataFrame(
        {
            "id": range(ROW_COUNT),
            "age": sample_values([0, 1, 10, 29, 30, 31, 100]),
            "region": sample_values(LABELS),
            'the "score"': sample_values([-1.5, 0.0, 0.1, 0.3, 2.0, 10.0]),
            "vip": sample_values([True, False]),
            "order": sample_values([datetime.date(2026, month, 1) for month in (1, 3, 12)]),
        }
    )


CUSTOMERS = build_customers()


@pytest.fixture(scope="module", params=["sqlite", "duckdb", "postgresql"])
def cursor(request):
    if request.param == "duckdb":
        with duckdb.connect() as connection:
            connection.register("source", CUSTOMERS)
            connection.execute('CREATE TABLE "my ""customers""; --" AS FROM source')
            yield connection
    elif request.param == "sqlite":
        with adbc_driver_sqlite.dbapi.connect() as connection:
            yield from open_cursor(connection)
    else:
        driver = adbc_driver_postgresql.dbapi
        with run_postgresql() as port, driver.connect(format_address(port), autocommit=True) as connection:
            yield from open_cursor(connection)


def open_cursor(connection):
    with connection.cursor() as cursor:
        cursor.adbc_ingest("source", CUSTOMERS.to_arrow(compat_level=pl.CompatLevel.oldest()))
        cursor.execute('ALTER TABLE source RENAME TO "my ""customers""; --"')
        yield cursor


def assert_same_probabilities(cursor, policy):
    cursor.execute(f"SELECT * FROM ({policy.to_sql(TABLE_NAME)}) AS result ORDER BY id")
    assert [column[0] for column in cursor.description] == [*CUSTOMERS.columns, *policy.actions]
    actual = np.array([row[CUSTOMERS.width :] for row in cursor.fetchall()])
    expected = policy.predict_probabilities(CUSTOMERS).to_numpy()
    assert len(np.unique(expected, axis=0)) > 1
    np.testing.assert_allclose(actual, expected, rtol=1e-12)


@pytest.mark.parametrize(
    "condition",
    [
        "age < 30",
        "NOT (age < 30 OR vip)",
        "age IS NULL OR age BETWEEN 10 AND 30",
        "age NOT BETWEEN 10 AND 30 AND age IS NOT NULL",
        "age / 20 > 1.2",
        '-age / "the ""score""" < -20',
        'ABS("the ""score""") * 2 - 1 >= COALESCE(age, 2)',
        '"the ""score""" = 0 OR age = 1',
        '"the ""score""" >= 0.3',
        "age NOT IN (-1, 10, 30)",
        "age = '30'",
        "region IN ('o''brien', 'c\\', 'a\"b')",
        "region <> 'north'",
        "LOWER(TRIM(region)) = 'north'",
        "region LIKE 'n%'",
        "region NOT LIKE '%rth'",
        "region LIKE '%''b%' -- comment",
        "vip = 1",
        "vip = FALSE",
        "vip IS NOT TRUE",
        "\"order\" >= '2026-03-01'",
        "\"order\" < DATE '2026-03-01'",
    ],
)
def test_condition_matches_database(cursor, condition):
    assert_same_probabilities(cursor, RulePolicy(Spaces(ACTIONS, (), True), (condition,), np.eye(3)[:2]))


@pytest.mark.parametrize("forbidden", [{}, {ACTIONS[0]: "age < 30", ACTIONS[1]: "region = 'o''brien' OR vip"}])
def test_table_policy_matches_database(cursor, forbidden):
    values = product(LABELS[1:], ["under 30", "30 and over"], [0, 0.1, 10], [0, 1])
    states = tuple(json.dumps(state, ensure_ascii=False) for state in values)
    spaces = Spaces(ACTIONS, states, True, columns=("region", "age", 'the "score"', "vip"), bins=(("age", (30.0,)),))
    table = np.random.default_rng(0).dirichlet(np.ones(3), len(states))
    table[::3] = [1, 0, 0]
    policy = td.Policy.from_array(UnconstrainedEnvironment(spaces), table)
    policy = dataclasses.replace(policy, forbidden=forbidden, default_probabilities=np.array([0.7, 0.3, 0]))
    assert_same_probabilities(cursor, policy)


def test_fitted_rules_match_database(cursor):
    action_values = np.random.default_rng(0).normal(size=(ROW_COUNT, 3))
    policy = fit_rules(CUSTOMERS.drop("id"), action_values, np.ones(ROW_COUNT), 15, Spaces(ACTIONS, (), True))
    assert len(policy.input_columns) == 5
    assert_same_probabilities(cursor, dataclasses.replace(policy, forbidden={ACTIONS[2]: "TRUE"}))


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("", "not one SQL expression"),
        ("age <", "not one SQL expression"),
        ("age < 30; DROP TABLE customers", "not one SQL expression"),
        ("age IN (SELECT 1)", "may use"),
        ("open('x') = 1", "may use"),
        ("region LIKE 'a_b'", "may use"),
        ("(" * 500 + "age" + ")" * 500, "not one SQL expression"),
        ("region = north", 'lacks the column "north"'),
        ("region > 3", 'column "region": expected a number'),
        ("\"order\" > 'soon'", "expected a date"),
    ],
    ids=lambda value: value[:30],
)
def test_invalid_condition_is_rejected(condition, message):
    with pytest.raises(td.InputError, match=message):
        parse_condition(condition).evaluate(CUSTOMERS)
