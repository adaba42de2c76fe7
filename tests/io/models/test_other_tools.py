"""What SARSOP and pomdp-solve make of our files."""

import os
import re
import shutil
import subprocess

import numpy as np
import pytest

import tiderl as td
from tiderl.io.models.formats import read_model, write_model
from tiderl.planning.mdp.optimum import compute_fully_observed_value


def make_inexpressible_model(costs):
    """Episodes end, rewards vary within a transition, and what is seen depends on the previous state."""
    rng = np.random.default_rng(0)
    shape = (3, 2, 5)
    return td.Model.from_outcomes(
        state=np.arange(3)[:, None, None],
        action=np.arange(2)[:, None],
        next_state=rng.integers(3, size=shape),
        observation=rng.integers(2, size=shape),
        probability=rng.dirichlet(np.ones(5), shape[:2]),
        reward=rng.normal(size=shape),
        ends=rng.random(shape) < 0.15,
        states=["one state", "T", "3"],
        actions=2,
        observations=2,
        discount=0.3,
        costs=costs,
    )


def solve_by_enumeration(model, belief, steps):
    """The optimum of a few steps, by enumerating all histories. The belief is not normalised."""
    table = model.table
    state, action = np.divmod(table.rows, len(model.actions))
    values = []
    for action_index in range(len(model.actions)):
        weight = belief[state] * table.weight * (action == action_index)
        values.append(weight @ table.reward)
        for observation in range(len(model.observations) if steps > 1 else 0):
            next_belief = np.bincount(
                table.target, weight * (table.observation == observation) * ~table.ends, len(belief)
            )
            values[-1] += model.discount * solve_by_enumeration(model, next_belief, steps - 1)
    return max(values)


def read_without_comments(path):
    path.write_text(re.sub("#.*", "", path.read_text()))
    return read_model(path)


@pytest.mark.parametrize("costs", [False, True])
def test_the_entries_alone_have_the_same_optimum(tmp_path, costs):
    model = make_inexpressible_model(costs)
    write_model(model, tmp_path / "m.pomdp")
    other = read_without_comments(tmp_path / "m.pomdp")
    assert not other.costs
    assert solve_by_enumeration(other, other.start, 4) == pytest.approx(solve_by_enumeration(model, model.start, 4))


@pytest.mark.parametrize("costs", [False, True])
def test_sarsop_finds_the_optimum_of_our_model(sarsop, tmp_path, costs):
    model = make_inexpressible_model(costs)
    write_model(model, tmp_path / "m.pomdp")
    command = [sarsop / "pomdpsol", "m.pomdp", "--precision", "1e-5"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True, timeout=60).stdout
    lower_bound = float(re.findall(r"^ *[\d.e-]+ +\d+ +\d+ +(\S+)", output, re.MULTILINE)[-1])
    assert lower_bound == pytest.approx(solve_by_enumeration(model, model.start, 7), abs=1e-3)


def test_pomdp_solve_finds_the_optimum_of_our_model(tmp_path):
    program = shutil.which("pomdp-solve", path=os.environ.get("POMDP_SOLVE"))
    if program is None:
        pytest.skip("pomdp-solve is not on PATH, nor in the directory that POMDP_SOLVE names")
    model = make_inexpressible_model(costs=True)
    write_model(model, tmp_path / "m.pomdp")
    command = [program, "-pomdp", "m.pomdp", "-horizon", "3", "-o", "out"]
    subprocess.run(command, cwd=tmp_path, capture_output=True, check=True, timeout=60)
    lines = (tmp_path / "out.alpha").read_text().split("\n")
    vectors = np.array([line.split() for line in lines[1::3]], float)
    assert (vectors[:, :3] @ model.start).max() == pytest.approx(solve_by_enumeration(model, model.start, 3), abs=1e-6)


@pytest.mark.parametrize("name", ["sarsop_Hallway.pomdp", "solve_bridge-repair.POMDP", "rlparsers_floatreset.pomdp"])
def test_sarsop_reads_our_copy_of_a_public_file(sarsop, shared_models, tmp_path, name):
    model = read_model(shared_models / name, 0.95)
    write_model(model, tmp_path / "m.pomdp")
    subprocess.run([sarsop / "pomdpconvert", "m.pomdp"], cwd=tmp_path, capture_output=True, check=True)
    converted = read_model(tmp_path / "m.pomdpx")
    assert compute_fully_observed_value(converted) == pytest.approx(
        model.signed(compute_fully_observed_value(model)), rel=1e-4
    )


def test_written_probabilities_never_exceed_one(tmp_path):
    probabilities = [0.2, 0.4, 0.3, 0.1]  # their sum is 1.0000000000000002
    model = td.Model.from_outcomes(
        state=0,
        action=0,
        next_state=0,
        probability=probabilities,
        reward=[1, 2, 3, 4],
        states=1,
        actions=1,
        discount=0.9,
    )
    write_model(model, tmp_path / "m.pomdp")
    assert re.findall(r"^[TO]:.* (\S+)$", (tmp_path / "m.pomdp").read_text(), re.MULTILINE) == ["1.0", "1.0"]


def test_saving_says_what_other_tools_will_miss(tmp_path):
    assert write_model(td.load("tiger"), tmp_path / "m.pomdp") == []
    (horizon, first) = write_model(td.load("gym:Taxi-v4"), tmp_path / "m.pomdp")
    assert "horizon of 200" in horizon
    assert "before the first action" in first
    assert f"# {horizon}" in (tmp_path / "m.pomdp").read_text()
    assert write_model(td.load("gym:CliffWalking-v1"), tmp_path / "m.mdp") == []
    assert "\nstart: 36\n" in (tmp_path / "m.mdp").read_text()
