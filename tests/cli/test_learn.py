from pathlib import Path

import pytest

import tiderl as td


def test_fit_then_plan_from_log(tiderl):
    td.rollout(td.load("tiger", horizon=50), "uniform", episodes=100).log.write_csv("log.csv")
    report = tiderl("fit log.csv --save fitted.npz --plot fit.png")
    assert (report["hidden_states"], report["has_memory"], report["transitions"]) == (2, True, 5000)
    assert Path("fit.png").stat().st_size
    tiderl("plan fitted.npz --effort 0.1 --save policy.json")
    assert tiderl("evaluate tiger policy.json")["value"] > 15
    assert "also reads that file" in tiderl("fit log.csv --save log.csv", status=2)
    assert "--gap cannot apply" in tiderl("pasql log.csv --discount 0.9 --gap", status=2)
    assert "steps cannot apply" in tiderl("pasql log.csv --discount 0.9 --steps 5", status=2)


def test_learn_saves_reported_policy(tiderl):
    report = tiderl("learn tiger --steps 10000 --horizon 200 --save policy.json --plot curve.svg")
    assert report["winner"].startswith("plan with")
    assert tiderl("evaluate tiger policy.json --horizon 200")["value"] == pytest.approx(report["value"])
