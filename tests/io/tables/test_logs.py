import io

import pandas as pd
import polars as pl
import pytest
from sample_logs import list_transitions

import tiderl as td
from tiderl._base.errors import InputError
from tiderl.io.tables.logs import read_log

CLEAN = """episode,state,action,reward,terminated
1,007,wait,0.5,0
1,NA,sell,2.25,1
2,007,sell,-1.5,0
2,7,wait,1000,0
2,NA,wait,0.125,1
"""
TRANSITIONS = [
    ("007", "wait", 0.5, "NA"),
    ("NA", "sell", 2.25, None),
    ("007", "sell", -1.5, "7"),
    ("7", "wait", 1000, "NA"),
    ("NA", "wait", 0.125, None),
]
SPREADSHEET = (
    "\ufeffSales, week 3;;;;\r\n\r\n Episode ;STATE;Action;Reward;Terminated\r\n1;007;wait;0,5;FALSE\r\n"
    '1; NA ;"sell";2,25;TRUE\r\n'
    ";;;;\r\n\r\n2;007;sell;-1,5;FALSE\r\n2;7;wait;1.000,00;FALSE\r\n2;NA;wait;0,125;TRUE\r\n"
)


@pytest.fixture
def read_text(tmp_path):
    def read_text(text, name="log.csv", **options):
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return read_log(tmp_path / name, **options)

    return read_text


def test_spreadsheet_export_equals_clean_csv(read_text):
    clean, saved = read_text(CLEAN), read_text(SPREADSHEET)
    assert list_transitions(clean) == list_transitions(saved) == TRANSITIONS
    first, second = (td.Retrainer(0.9, solver="newton").update(log).policy for log in (clean, saved))
    assert set(first.agent_states) == {"007", "7", "NA"}
    assert first.probabilities.tolist() == second.probabilities.tolist()
    assert td.pasql(saved, period=2, discount=0.9).policy.act("007") == "sell"


def test_frames_and_parquet_equal_csv(tmp_path):
    frame = pl.read_csv(CLEAN.encode(), schema_overrides={"state": pl.String, "terminated": pl.Int8})
    frame = frame.with_columns(pl.col("terminated").cast(pl.Boolean), pl.col("action").cast(pl.Categorical))
    frame.write_parquet(tmp_path / "log.parquet")
    for source in (frame, tmp_path / "log.parquet", pd.DataFrame(frame.to_dict(as_series=False))):
        assert list_transitions(read_log(source)) == TRANSITIONS


def test_integer_states_with_nulls_keep_their_labels(read_text):
    frame = pd.read_csv(io.StringIO("state,action,reward,next_state,done\n1,0,1,2,0\n2,0,1,,1"))
    assert read_log(frame).spaces.observations == read_text(frame.to_csv()).spaces.observations == ("1", "2")


def test_truncation_is_not_termination(read_text):
    log = read_text("state,action,reward,truncated\na,x,1,0\nb,x,2,1\nc,x,3,0\nd,x,4,0\n")
    assert list_transitions(log) == [("a", "x", 1, "b"), ("c", "x", 3, "d")]
    assert (log.starts.tolist(), log.unused_rows) == ([[1, 0, 1, 0]], 2)


def test_consecutive_terminations_are_separate_episodes(read_text):
    log = read_text("observation,action,reward,terminal\na,x,1,1\na,x,2,1\na,x,3,0\nb,x,4,1\n")
    assert (log.episodes, log.reward.tolist(), log.step.tolist()) == (3, [1, 2, 3, 4], [0, 0, 0, 1])


def test_interleaved_episodes_are_grouped(read_text):
    lines = CLEAN.splitlines()
    assert list_transitions(read_text("\n".join(lines[i] for i in (0, 1, 3, 4, 2, 5)))) == TRANSITIONS


def test_next_state_mismatch_starts_an_episode(read_text):
    log = read_text("state,action,reward,Next State\na,x,1,b\nb,x,2,c\na,x,3,b\n")
    assert (len(log), log.episodes, log.step.tolist()) == (3, 2, [0, 1, 0])


@pytest.mark.parametrize(
    "labels",
    [("9", "10"), ("1.25", "1.5"), ("2024-12-31", "2025-01-01"), ("31/12/2024", "01/01/2025"), ("week 9", "week 10")],
)
def test_deployments_are_sorted_by_value(read_text, labels):
    log = read_text(f"deployment,state,action,reward,done\n{labels[1]},a,x,2,1\n{labels[0]},a,x,1,1\n")
    assert (log.deployments, log.reward.tolist(), log.deployment.tolist()) == (labels, [1, 2], [0, 1])


def test_mixed_line_endings_and_blank_lines_are_skipped(read_text):
    mixed = CLEAN.replace("1\n", "1\r\n  \n")
    assert list_transitions(read_text(mixed)) == TRANSITIONS
    with pytest.raises(InputError, match="row 5: the reward is empty"):
        read_text(mixed.replace("-1.5", ""))


def test_visually_identical_labels_are_merged(read_text):
    log = read_text("state,action,reward,done\nle café,x,1,1\nle\u00a0cafe\u0301,x,1,1\n")
    assert len(log.spaces.observations) == 1
    assert read_text("state,action,reward,done\ncafe\u0301\u200b,x,1,1\n").spaces.observations == ("café",)
    with pytest.raises(td.InputError, match='"Wait" and "wait" look like one label'):
        read_text(CLEAN.replace("wait", "Wait", 1))
    with pytest.raises(td.InputError, match="look like one label"):
        td.assess({"action": ["wait", "Wait"], "reward": [1, 2]}, "uniform", 0)


def test_case_variant_in_later_log_requires_exact_labels(read_text, tmp_path):
    retrainer, later = td.Retrainer(0.9, solver="newton"), tmp_path / "later.csv"
    retrainer.update(read_text(CLEAN))
    later.write_text(CLEAN.replace("wait", "Wait"))
    with pytest.raises(td.InputError, match='"wait" and "Wait" look like one label'):
        retrainer.update(later)
    assert retrainer.deployments == 1
    update = retrainer.update(td.read_log(later, exact_labels=True))
    assert {"wait", "Wait"} < set(update.policy.actions)
    assert update.new_actions == ["Wait"]


@pytest.mark.parametrize(
    ("separator", "cells", "expected"),
    [
        (",", ['"1,234.5"', '"1,000"', "7"], [1234.5, 1000, 7]),
        (",", ['"1,234,567"', '"2,500"', "0.5"], [1234567, 2500, 0.5]),
        (";", ["1.234,5", "1.000", "1,500"], [1234.5, 1000, 1.5]),
        (";", ["1 234,5", "1\u202f000", "\u22122"], [1234.5, 1000, -2]),
        (";", ["1'234.5", "1.125", "12 %"], [1234.5, 1.125, 0.12]),
        (";", ["1,500", "2", "3"], [1.5, 2, 3]),
        (";", ["1.500", "2", "3"], None),
        (";", ["1,500", "0.5", "3"], None),
        (",", ['"1,500"', "2", "3"], None),
    ],
)
def test_number_format_is_inferred_per_column(read_text, separator, cells, expected):
    rows = [("state", "action", "reward", "done"), *(("a", "x", cell, "1") for cell in cells)]
    text = "\n".join(map(separator.join, rows))
    if expected is None:
        with pytest.raises(InputError, match="row 2: cannot read"):
            read_text(text)
    else:
        assert read_text(text).reward.tolist() == expected


def test_carriage_return_line_endings_are_read(read_text):
    assert list_transitions(read_text(CLEAN.replace("\n", "\r"))) == TRANSITIONS


def test_custom_headings_map_to_roles(read_text):
    text = CLEAN.replace("state", "Customer's Tier").replace("reward", "profit")
    assert (
        list_transitions(read_text(text, columns={"observation": "customer's tier", "reward": "profit"})) == TRANSITIONS
    )
    with pytest.raises(InputError, match='no column "state"'):
        read_text(text)
    with pytest.raises(InputError, match='Did you mean "reward"'):
        read_text(text, columns={"rewrd": "profit"})


def test_existing_path_is_not_expanded_as_pattern(read_text):
    read_text(CLEAN.replace("0.5", "9"), "it's 1.csv")
    assert list_transitions(read_text(CLEAN, "it's [1].csv")) == TRANSITIONS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("-1.5", ""), "row 4: the reward is empty"),
        (SPREADSHEET.replace("-1,5", ""), "row 8: the reward is empty"),
        (SPREADSHEET.replace("1.000,00", "1.000"), 'row 9: cannot read "1.000"'),
        (CLEAN.replace("1000", '"1,000"'), 'row 5: cannot read "1,000"'),
        (CLEAN.replace("1000", "inf"), 'row 5: cannot read "inf"'),
        (CLEAN.replace("2.25", "2,25"), "row 3: .*more cells"),
        (CLEAN.replace("2.25,1", "2.25,maybe"), 'row 3: terminated must be .*"maybe"'),
        (CLEAN.replace("2,7,", "2,,"), "row 5: the state is empty"),
        (CLEAN.replace("2,7,", ",7,"), "row 5: the episode is empty"),
        (CLEAN.replace("episode", "State"), "two columns"),
        (CLEAN.replace("NA", "é").encode("latin-1"), "UTF-8"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        ("state,action,reward\n", "no rows"),
        ("state,action,reward\na,x,1\n", "no transition"),
        ("", "empty"),
        (CLEAN.replace(",wait,1000", ",,1000"), "row 5: the action is empty"),
        (CLEAN.replace("2,7,wait,1000", "2,7,1000"), "row 5: .*fewer cells"),
        (CLEAN[:-4], "row 6: .*fewer cells"),
        (CLEAN.replace("2,7,", '2,"7,'), "row 5: a quotation mark is not closed"),
        (CLEAN.replace("2,7,", '2,7",'), "row 5: a cell with a quotation mark"),
        ("0.0e+00,1.0e+00,2.5e+00\n" * 2, "first row must name the columns"),
        ("# state action reward\n0 1 2\n", "separated by a comma"),
    ],
    ids=lambda value: str(value)[-12:],
)
def test_error_names_row_and_cause(read_text, text, message):
    with pytest.raises(InputError, match=message):
        read_text(text)
