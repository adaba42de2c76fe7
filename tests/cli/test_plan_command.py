import pytest

import tiderl as td


def test_with_no_class_the_optimum_is_found_and_saved(tiderl, tmp_path):
    result = tiderl("plan tiger --save p.json --plot bounds.png")
    assert (result["value"], result["upper_bound"]) == pytest.approx((19.371368, 19.371368), abs=1e-5)
    assert tiderl("evaluate tiger p.json")["value"] == pytest.approx(result["value"])
    assert (tmp_path / "bounds.png").stat().st_size


def test_a_range_of_nodes_gives_a_row_for_each(tiderl, tmp_path):
    result = tiderl("plan tiger --nodes 1-2,4 --deterministic --effort 0.5 --plot sizes.svg")
    assert [(row["nodes"], round(row["value"], 2)) for row in result["periods"]] == [(1, -20), (2, -20), (4, 19.37)]
    assert result["nodes"] == 4
    assert "best policy of any kind" in (tmp_path / "sizes.svg").read_text()


def test_a_horizon_and_terminal_values_count(tiderl):
    assert tiderl("plan tiger --discount 1 --horizon 3")["value"] == pytest.approx(2.72)
    assert tiderl("plan tiger --set discount=1 --set horizon=3")["value"] == pytest.approx(2.72)
    assert tiderl("plan tiger --discount 1 --horizon 1 --terminal-value tiger-left=8")["value"] == pytest.approx(3)


@pytest.mark.parametrize(
    ("options", "message"),
    [("--nodes two", "cannot read the nodes"), ("--nodes 0", "nodes"), ("--period 3-1", "at least one period")],
)
def test_a_bad_class_gets_a_message(tiderl, options, message):
    assert message in tiderl(f"plan tiger {options}", status=2)


MACHINE = """
import enum
import tiderl as td

Wear = enum.Enum("Wear", "NEW WORN")

def list_outcomes(wear, action):
    if action == "repair":
        yield 1, Wear.NEW, 3
    else:
        yield 0.5, wear, 2 * (wear is Wear.WORN)
        yield 0.5, Wear.WORN, 2 * (wear is Wear.WORN)

def is_worn(wear, action):
    return wear is Wear.WORN

def repair_when_worn(wear):
    return "repair" if wear is Wear.WORN else "run"

model = td.Model.from_function(list_outcomes, Wear.NEW, ["run", "repair"], costs=True)
"""


def test_a_python_file_gives_the_model_the_constraints_and_the_rule(tiderl, tmp_path):
    (tmp_path / "m.py").write_text(MACHINE)
    result = tiderl("plan m.py:model --criterion average --constraint repair<=0.25 --values v.csv --save p.json")
    # With repairs in a fraction f of the steps, the machine is new in 2f and runs worn in 1 - 3f.
    assert (result["criterion"], result["value"]) == ("average", pytest.approx(2 - 3 * 0.25))
    assert result["constraints"] == [pytest.approx({"name": "repair", "limit": 0.25, "value": 0.25, "shadow_price": 3})]
    assert (tmp_path / "v.csv").read_text().startswith("state,action,value,q_run,q_repair\nWear.NEW,run,")
    assert tiderl("evaluate m.py:model p.json --criterion average")["value"] == pytest.approx(result["value"])
    result = tiderl("evaluate m.py:model m.py:repair_when_worn --criterion average --constraint m.py:is_worn=0.3")
    assert (result["value"], result["upper_bound"], result["constraints"][0]["value"]) == pytest.approx((1, 1, 1 / 3))
    assert not result["constraints"][0]["is_satisfied"]
    assert "is a step function" in tiderl("plan m.py:list_outcomes", status=2)
    assert "as in m.py:model" in tiderl("plan m.py", status=2)
    assert "COSTS=LIMIT" in tiderl("plan m.py:model --constraint repair>=1", status=2)


def test_saving_never_overwrites_a_state_file(tiderl, tmp_path):
    td.Retrainer(0.9).save("state.json")
    for name in ("state.npz", "state.csv", "state.html"):
        (tmp_path / name).write_bytes((tmp_path / "state.json").read_bytes())
    contents = {path: path.read_bytes() for path in tmp_path.iterdir()}
    plan = td.plan("tiger", horizon=1)
    for item, name in ((plan.policy, "state.json"), (plan.model, "state.npz"), (plan.model, "state.csv")):
        with pytest.raises(td.InputError, match="state"):
            td.save(item, name)
    for command in ("plan tiger --save state.json", "plan tiger --report state.html", "convert tiger state.npz"):
        assert "state" in tiderl(command, status=2)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == contents
