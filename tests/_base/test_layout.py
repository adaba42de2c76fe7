from xml.etree import ElementTree

import pytest

import tiderl as td
from tiderl._base.layout import format_columns, render_html

NAME = "<b>two   gaps</b> & $x$"


def parse_tables(page):
    found = ElementTree.fromstring(page).iter("table")
    return [[[(cell.tag, cell.text) for cell in row] for row in table.iter("tr")] for table in found]


def test_a_result_and_its_policy_show_real_tables_and_names_stay_text():
    plan = td.plan(td.Model.from_arrays([[[1], [1]]], [[1, 2]], discount=0.5, states=["聞く"], actions=["a", NAME]))
    rules = [[("th", "agent state"), ("th", "action")], [("td", "聞く"), ("td", NAME)]]
    assert parse_tables(plan._repr_html_()) == parse_tables(plan.policy._repr_html_()) == [rules]
    assert "The exact value is 4." in ElementTree.fromstring(plan._repr_html_()).find("p").text


@pytest.mark.parametrize("joint", ["\n", "\n\n", "\nwords\n"])
def test_a_table_that_begins_another_does_not_split_it(joint):
    page = render_html(lambda: format_columns(("a", 1), ("b", 2)) + joint + format_columns(("a", 1)))
    assert [len(table) for table in parse_tables(page)] == [2, 1]


def test_wide_letters_keep_columns_aligned():
    assert format_columns(("聞く", 1), ("hear", 2), indent="") == "聞く   1\nhear   2"
