from pathlib import Path

import pytest

import tiderl as td


def test_optimum_is_printed_saved_and_plotted(tiderl):
    result = tiderl("optimum pricing --effort 0.2 --save best.json --plot best.svg")
    assert result["value"] == pytest.approx(td.load_world("pricing").performative_value(td.load_policy("best.json")))
    assert result["stable_value"] == pytest.approx(tiderl("stable-point pricing")["value"])
    assert "always 1.0" in Path("best.svg").read_text()


def test_unset_options_are_not_passed(tiderl):
    assert tiderl("retrain pricing --method rr --rounds 2 --samples 10")["steps"] == 20
    assert "growth" in tiderl("retrain pricing --method rr --growth 1.1", status=2)


def test_several_seeds_give_means_and_one_hint(tiderl):
    result = tiderl("retrain antibiotics --rounds 10 --seeds 2 --workers 1")
    assert result["value"] == pytest.approx(sum(result["by_seed"]["value"]) / 2)
    assert ["(2 of 2 runs)" in note for note in result["notes"]] == [True]
