import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tiderl as td


def test_info_and_evaluate(tiderl):
    info = tiderl("info tiger")
    assert (info["states"], info["actions"], info["observations"], info["discount"]) == (2, 3, 2, 0.95)
    assert info["fully_observed_value"] == pytest.approx(200)
    assert tiderl("evaluate tiger uniform --discount 0.5")["value"] == pytest.approx(-182 / 3)


@pytest.mark.parametrize(
    "command",
    [
        "pasql --period 2 --memory window:2 --plot q.png",
        "learn --steps 100000 --plot l.pdf",
        "plan --nodes 2 --effort 0.3",
    ],
)
def test_a_saved_policy_has_the_reported_value(tiderl, command):
    actual = tiderl(f"{command} maintenance --save p.json")
    assert tiderl("evaluate maintenance p.json")["value"] == pytest.approx(actual["value"])
    assert actual["value"] <= actual["upper_bound"]


def test_costs_stay_costs(tiderl, tmp_path):
    (tmp_path / "c.mdp").write_text(
        "discount: 0.5 values: cost states: 1 actions: 2 T: * identity R: 0:0:0 3 R: 1:0:0 1"
    )
    for command in ("pasql c.mdp --steps 1000", "learn c.mdp --steps 50000", "plan c.mdp"):
        assert tiderl(command)["value"] == pytest.approx(2)


def test_retraining_does_not_depend_on_the_workers(tiderl):
    one, two = (tiderl(f"retrain grid --method mdrr --rounds 30 --seeds 3 --workers {n} --plot r.svg") for n in (1, 2))
    assert one == two
    assert one["steps"] > 30 * 3 * 1000


def test_a_world_that_prints_leaves_the_json_whole(tiderl, tmp_path):
    (tmp_path / "w.py").write_text(
        "import tiderl as td\nworld = td.World(td.load('routing'), lambda m, p: print('hello') or m)"
    )
    assert tiderl("retrain w.py:world --rounds 9 --seeds 2 --episodes 0 --discount 0.5")["verdict"] == "converged"


def test_the_weekly_update_keeps_its_state_through_a_failure(tiderl, tmp_path):
    rows = "".join(f"a,{action},{reward},a,1\n" for action, reward in [("x", 5), ("y", 0)] * 10)
    (tmp_path / "log.csv").write_text("state,action,reward,next_state,deployment\n" + rows)
    assert tiderl("update log.csv --discount 0.9 --state s.json --save p.json")["transitions"] == 20
    policy, before = json.loads((tmp_path / "p.json").read_text()), (tmp_path / "s.json").read_bytes()
    assert policy["actions"][np.argmax(policy["probabilities"])] == "x"
    (tmp_path / "bad.csv").write_text("state,action,reward\na,x,\n")
    assert "reward" in tiderl("update bad.csv --state s.json", 2)
    assert "--discount 0.9" in tiderl("update log.csv --state s.json --discount 0.5", 2)
    assert (tmp_path / "s.json").read_bytes() == before
    assert tiderl("update log.csv --state s.json")["skipped"] == ["1"]
    assert tiderl("pasql log.csv --discount 0.9")["value"] == pytest.approx(50)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("info tigre", 'Did you mean "tiger"'),
        ("info missing.pomdp", "missing.pomdp: no such file"),
        ("retrain grid --method mdr", 'Did you mean "mdrr"'),
        ("retrain grid --set rat=1", 'Did you mean "rate"'),
        ("retrain audience --solver newton", "hides its state"),
        ("pasql tiger --discount 2", "discount must be"),
        ("pasql tiger --save nowhere/p.json", "does not exist"),
        ("plan tiger --discount 1", "must end"),
    ],
)
def test_bad_input_gets_one_message(tiderl, command, message):
    error = tiderl(command, 2).splitlines()[-1]
    assert error.startswith("error: ")
    assert message in error


@pytest.mark.parametrize("command", ["plan m.csv --save m.csv", "pasql m.csv --save ./m.csv", "convert m.csv m.csv"])
def test_an_input_is_never_overwritten(tiderl, command):
    tiderl("convert tiger m.csv")
    before = Path("m.csv").read_bytes()
    assert "would overwrite" in tiderl(command, 2)
    assert Path("m.csv").read_bytes() == before


def test_help_imports_nothing_heavy():
    code = "import sys, tiderl.cli; print(sorted({'numba', 'numpy', 'matplotlib', 'polars'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[]\n"


def test_ctrl_c_as_a_kernel_returns_does_not_crash():
    code = """
import _thread, threading, tiderl as td
from tiderl._base.errors import unwrap_interrupts
model = td.load("grid")
td.evaluate(model), td.occupancy(model), td.best_response(model, 0)
for _ in range(100):
    try:
        with unwrap_interrupts():
            threading.Timer(0.001, _thread.interrupt_main).start()
            while True:
                td.evaluate(model), td.occupancy(model), td.best_response(model, 0)
    except KeyboardInterrupt:
        print("stopped")
"""
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=300)
    assert process.stdout == 100 * "stopped\n", process.stderr


@pytest.mark.parametrize("call", ["retrain('grid', rounds=10**7", "learn('tiger', steps=10**11"])
def test_ctrl_c_inside_a_kernel_is_a_keyboard_interrupt(call):
    code = f"""
import _thread, threading, tiderl as td
for _ in range(8):
    timer = threading.Timer(0.05, _thread.interrupt_main)
    try:
        td.{call}, progress=lambda fraction: fraction > 0 and timer.ident is None and timer.start())
    except KeyboardInterrupt:
        print("stopped")
"""
    process = subprocess.run([sys.executable, "-X", "faulthandler", "-c", code], capture_output=True, text=True)
    assert process.stdout == 8 * "stopped\n", process.stderr


def test_output_survives_a_pipe_that_is_not_utf_8(tmp_path):
    command = [sys.executable, "-m", "tiderl", "plan", "tiger", "--nodes", "2", "--effort", "0.1"]
    process = subprocess.run(
        command, env=os.environ | {"PYTHONIOENCODING": "cp1252"}, capture_output=True, cwd=tmp_path
    )
    assert (process.returncode, b"listen" in process.stdout) == (0, True), process.stderr


def test_a_horizon_is_set_and_lifted(tiderl):
    assert tiderl("info tiger --discount 1 --horizon 3 --terminal-value tiger-left=4")["fully_observed_value"] == 32
    assert tiderl("info tiger --discount 1")["fully_observed_value"] is None
    assert tiderl("evaluate gym:FrozenLake-v1 uniform")["upper_bound"] == pytest.approx(0.522281, abs=1e-6)
    assert tiderl("info gym:FrozenLake-v1 --horizon none")["fully_observed_value"] == pytest.approx(0.542026, abs=1e-6)
    assert "whole number" in tiderl("info tiger --horizon soon", status=2)


def test_every_verb_takes_the_same_sources(tiderl):
    Path("mine.py").write_text("import tiderl as td\nmodel = td.load('tiger')\n")
    assert tiderl("info mine.py:model")["states"] == 2
    assert td.occupancy("tiger").sum() == pytest.approx(20)
    assert td.evaluate(td.load_world("pricing")) == td.evaluate("pricing")
    assert td.stable_point("pricing").occupancy.sum() == pytest.approx(10)
    assert td.best_response("pricing").occupancy.sum() == pytest.approx(10)
    assert td.to_gymnasium("tiger").action_space.n == 3
