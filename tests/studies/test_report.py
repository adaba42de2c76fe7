import io
import re
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from tiderl._base import plotting
from tiderl._base.errors import InputError
from tiderl.studies import plots, tables
from tiderl.studies.line_styles import assign_styles
from tiderl.studies.papers import copy_study, performative
from tiderl.studies.papers.claims import check_claims
from tiderl.studies.report import report, write_report
from tiderl.studies.runs import Run, Setting
from tiderl.studies.study import Cell, Experiment, Study, format_label, read_study
from tiderl.studies.sweep import sweep


def make_discount_study(*discounts):
    part = {"name": "a", "job": "evaluate", "settings": {"source": "tiger"}, "grid": {"discount": list(discounts)}}
    return {"experiment": [part]}


def make_grid_study(*grids):
    cells = [[Cell("", format_label(varied), varied) for varied in grid] for grid in grids]
    parts = [Experiment(str(i), "", "", [], c, [], []) for i, c in enumerate(cells)]
    return Study("", None, False, parts, {"": Setting("plan", "tiger", {}, None, {}, {}, "")}, "")


@pytest.mark.parametrize(
    "name", ["runs.parquet", "curves.parquet", "study.json", "report.html", "figures/1-a-values.pdf"]
)
@pytest.mark.parametrize("earlier", [False, True], ids=["a new directory", "over our own"])
def test_other_peoples_files_are_left_alone(tmp_path, name, earlier):
    if earlier:
        sweep(make_discount_study(0.5, 0.6), tmp_path, workers=1)
        if not name.endswith((".parquet", ".json")):
            report(tmp_path)
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match=re.escape(name)):
        report(sweep(make_discount_study(0.5, 0.7), tmp_path, workers=1).folder)
    assert (tmp_path / name).read_text() == "mine"


def test_a_report_goes_when_its_tables_change_and_only_then(tmp_path):
    sweep(make_discount_study(0.5, 0.6), tmp_path, workers=1)
    page = report(tmp_path)
    (tmp_path / "figures" / "mine.png").write_text("mine")
    sweep(make_discount_study(0.5, 0.6), tmp_path, workers=1)
    assert page.exists()
    sweep(make_discount_study(0.5), tmp_path, workers=1)
    assert not page.exists()
    assert [path.name for path in (tmp_path / "figures").iterdir()] == ["mine.png"]


def test_reproduce_refuses_before_its_work(tiderl):
    Path("out").mkdir()
    Path("out/report.html").write_text("mine")
    assert "did not write" in tiderl("reproduce periodic --out out", status=2)
    assert not Path("out/journal").exists()


def test_differences_are_paired_by_seed_with_students_interval():
    noise = np.array([0.0, 50, -30, 20])
    gains = np.array([1.0, 1.5, 0.5, 1.2])
    groups = {
        "old": [Run("", seed, summary={"value": value}, costs=True) for seed, value in enumerate([*noise, 99.0])],
        "new": [Run("", seed, summary={"value": noise[seed] + gains[seed]}, costs=True) for seed in (3, 1, 0, 2)],
    }
    settings = dict.fromkeys(groups, Setting("plan", "tiger", {}, None, {}, {}, ""))
    low, high = stats.ttest_rel(noise + gains, noise).confidence_interval()
    table = tables.build_paired_table(groups, settings)
    assert table.header[-1] == "cost"
    assert table.rows == [["new", "old", "4", f"+1.05 ± {(high - low) / 2:.2f}"]]
    assert tables.format_heading("upper_bound", groups) == "lower bound"


def test_a_method_keeps_its_color_and_no_two_settings_look_alike():
    crossed = [{"method": method, "rate": rate} for method in ("mdrr", "pooled", "rr") for rate in (1, 2)]
    actual = assign_styles(
        make_grid_study([{"method": "rr"}, {"method": "mdrr"}], crossed, [{"delay": k} for k in range(28)])
    )
    assert actual["0"]["method=rr"].color == actual["1"]["method=rr, rate=2"].color
    assert actual["0"]["method=mdrr"].color == actual["1"]["method=mdrr, rate=1"].color
    assert [len(set(part.values())) for part in actual.values()] == [2, 6, 28]


def test_a_long_legend_fits_and_names_are_not_read_as_math():
    labels = [rf"_$\nonsense$ метод {number} " + "with a long name " * (number % 6) for number in range(28)]
    study = make_grid_study([{"name": label} for label in labels])
    styles = dict(zip(labels, assign_styles(study)["0"].values(), strict=True))
    groups = {label: [Run("", 0, curves={"round": [1, 2], "value": [1e3, 1e-3]})] for label in labels}
    figure = plots.plot_curves(groups, styles, "round", ["value"], {})
    plotting.render_figure(figure, io.BytesIO(), "png")
    (legend,) = figure.legends
    box = legend.get_window_extent()
    assert len(legend.get_texts()) == 28
    assert figure.bbox.contains(box.x0, box.y0) and figure.bbox.contains(box.x1, box.y1)
    assert box.y1 < figure.axes[0].bbox.y0 and figure.axes[0].bbox.height > 2 * figure.dpi


def test_powers_of_ten_stay_math_while_names_do_not():
    _, (axes,) = plotting.create_panels(1, 1)
    axes.set(yscale="log", ylim=(1e-3, 1e3), xlabel="$5 or $6", xticks=[0], xticklabels=["$a$"])
    plotting.finalize_axes(axes)
    assert all(label.get_parse_math() for label in axes.get_yticklabels())
    assert not any(label.get_parse_math() for label in (axes.xaxis.label, *axes.get_xticklabels()))


def test_every_kind_of_result_is_swept_and_reported(tmp_path):
    parts = [
        {"name": "both", "job": "retrain", "settings": {"source": "audience", "rounds": 4, "episodes": 50}},
        {"name": "learn", "job": "learn", "settings": {"source": "tiger", "steps": 20_000}},
    ]
    parts = [part | {"grid": {"period": [1, 2]}} for part in parts]
    parts.append({"name": "best", "job": "optimum", "settings": {"source": "pricing", "effort": 0.1}})
    settings = {"source": "pricing", "rounds": 4}
    parts.append({"name": "retrained", "job": "retrain", "settings": settings, "reference": "best"})
    parts.append({"name": "played", "job": "rollout", "settings": {"source": "tiger", "episodes": 10}})
    results = sweep({"seeds": 2, "experiment": parts}, tmp_path, workers=1)
    assert results.failed == 0
    assert results.runs["value"].null_count() == 0
    assert set(results.curves["experiment"]) >= {"both", "learn"}
    page = report(tmp_path).read_text("utf-8")
    assert page.count("<img") == len(list(tmp_path.glob("figures/*.pdf"))) == 6
    best, retrained = (results.runs.filter(experiment=name)["value"] for name in ("best", "retrained"))
    shown = re.search(r"<td>pricing</td><td>best</td><td>2</td><td>(\S+?)[ <]", page)[1]
    assert float(shown) == pytest.approx((retrained - best).mean(), abs=0.01)
    assert {claim.verdict for claim in check_claims(results, performative.CHECKS)} == {"not checked"}


def test_the_periodic_paper_reproduces_but_for_its_claim_about_windows(tmp_path):
    results = sweep(copy_study("periodic", tmp_path), tmp_path, workers=1, quick=True)
    assert [claim.verdict for claim in write_report(tmp_path).claims] == ["held"] * 9 + ["did not hold"]
    actual = results.runs.filter(experiment="example-2")["value"][:5]
    np.testing.assert_allclose(actual, [4.022140, 4.022140, 7.479549, 6.184356, 8.810356], atol=1e-5)


def test_the_published_recipe_stays_far_from_the_stable_point(tmp_path):
    results = sweep(copy_study("performative", tmp_path), tmp_path, workers=1, quick=True)
    recipe, _, pooled = check_claims(results, performative.CHECKS)[-3:]
    assert (recipe.verdict, pooled.verdict) == ("did not hold", "held")
    assert {setting.arguments["horizon"] for setting in results.study.settings.values()} == {50}


def test_a_method_that_an_experiment_fixes_has_the_color_that_it_has_elsewhere():
    common = {"source": "grid", "rounds": 3}
    varied = {"name": "varied", "job": "retrain", "settings": common, "grid": {"method": ["rr", "pooled", "drr"]}}
    fixed = {"name": "fixed", "job": "retrain", "settings": common | {"method": "drr"}, "grid": {"delay": [1, 2]}}
    actual = assign_styles(read_study({"experiment": [varied, fixed]}, False)[0])
    assert {look.color for look in actual["fixed"].values()} == {actual["varied"]["method=drr"].color}
    assert len(set(actual["fixed"].values())) == 2
