import contextlib
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from tiderl import api
from tiderl._base.errors import InputError
from tiderl.studies import runs, store
from tiderl.studies.report import report
from tiderl.studies.sweep import sweep

VERSION1 = Path(__file__).with_name("version1")
VERSION2 = Path(__file__).with_name("version2")
WORLD = """
import time
from pathlib import Path
from tiderl.api import load_world

def world(seed, pause=0.0, broken=""):
    time.sleep(pause)
    if seed == 1 and broken and Path(broken).exists():
        raise ValueError("<script>no</script>")
    return load_world("grid", seed)
"""
STUCK = """
import os, tempfile, time
from pathlib import Path
from tiderl.api import load_world

def world(seed, directory):
    if seed:
        with tempfile.TemporaryDirectory(prefix="copy"):
            Path(directory, f"{os.getpid()}.pid").touch()
            time.sleep(300)
    return load_world("pricing")
"""
OWN = """
class Third:
    def due(self, rounds):
        return rounds % 3 == 0

    def weights(self, rounds):
        return [1]

class Left:
    def improve(self, estimate, policy):
        return [[1, 0, 0, 0]] * len(policy)
"""
SLOW = """
seeds = 16
[[experiment]]
name = "slow"
job = "retrain"
settings = { source = "mine.py:world", rounds = 5, parameters.pause = 0.1 }
"""


def make_study(seeds=2, methods=("rr", "pooled"), **settings):
    settings = {"source": "grid", "rounds": 6, **settings}
    part = {"name": "a", "job": "retrain", "settings": settings, "grid": {"method": list(methods)}}
    return {"seeds": seeds, "experiment": [part]}


def assert_same(one, other):
    assert_frame_equal(one.runs, other.runs, check_exact=True)
    assert_frame_equal(one.curves, other.curves, check_exact=True)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def build_command(*arguments):
    return [sys.executable, "-m", *map(str, arguments)]


@pytest.fixture(scope="module")
def slow_study(tmp_path_factory):
    directory = tmp_path_factory.mktemp("slow")
    (directory / "mine.py").write_text(WORLD)
    (directory / "study.toml").write_text(SLOW)
    return directory / "study.toml", sweep(directory / "study.toml", directory / "expected", workers=1)


@pytest.mark.parametrize("startup_seconds", [0.001, 100])
def test_a_sweep_equals_direct_calls_whatever_the_workers(tmp_path, monkeypatch, startup_seconds):
    monkeypatch.setattr("tiderl.studies.executors._WORKER_STARTUP_SECONDS", startup_seconds)
    results = sweep(make_study(), tmp_path / "one", workers=1)
    direct = [api.retrain("grid", method, rounds=6, seed=seed).value for method in ("rr", "pooled") for seed in (0, 1)]
    assert results.runs["value"].to_list() == direct
    assert_same(results, sweep(make_study(), tmp_path / "two", workers=2))
    assert_same(results, store.load_results(tmp_path / "two"))
    assert_frame_equal(results.curves, pl.read_parquet(tmp_path / "one" / "curves.parquet"))
    assert_same(results, pickle.loads(pickle.dumps(results)))


def test_runs_that_a_batch_has_no_time_for_are_handed_out_again(tmp_path, monkeypatch):
    def run_first_only(batch, progress):
        return runs.run_batch(batch._replace(seconds=0))[0], 1e-9  # so that the next batch holds all that is left

    monkeypatch.setattr("tiderl.studies.executors.run_batch", run_first_only)
    part = {"name": "a", "job": "evaluate", "grid": {"source": ["tiger", "example3"], "discount": [0.5, 0.9]}}
    results = sweep({"seeds": 2, "experiment": [part]}, tmp_path, workers=1)
    direct = [api.evaluate(api.load(name, discount)) for name in ("tiger", "example3") for discount in (0.5, 0.9)]
    assert results.runs["value"].to_list() == np.repeat(direct, 2).tolist()


def test_only_what_is_missing_is_computed_and_settings_never_mix(tmp_path):
    first = sweep(make_study(), tmp_path, workers=1)
    assert sweep(make_study(3, ("rr", "pooled", "drr")), tmp_path, workers=1).computed == 5
    assert sweep(make_study(regularization=0.5), tmp_path, workers=1).computed == 4
    again = sweep(make_study(delay=1), tmp_path, workers=1)
    assert again.computed == 0
    assert_same(first, again)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (make_study(regularisation=1), 'Did you mean "regularization"'),
        (make_study(methods=("rr", "mdr")), 'Did you mean "mdrr"'),
        (make_study(methods=("mdrr", "rr"), growth=2.0), "with method=rr: growth does not apply.*variants"),
        ({"experiment": [{"name": "a", "job": "plan", "plots": ["value"]}]}, "plots does not apply"),
        (make_study(rounds=0), "rounds must be"),
        (make_study(parameters={"rat": 1}), 'Did you mean "rate"'),
        (make_study(source="absent.py:world"), "absent.py: no such file"),
        (make_study(seeds=[]), "number of seeds"),
        (make_study(methods=()), "grid.method"),
        (make_study(memory=len), "plain data"),
        ({**make_study(), "seed": 1}, 'Did you mean "seeds"'),
        ({**make_study(), "format_version": 2}, "Upgrade"),
    ],
)
def test_bad_settings_are_refused_before_any_work(tmp_path, bad, message):
    with pytest.raises(InputError, match=message):
        sweep(bad, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_failed_run_stays_visible_and_is_tried_again(tmp_path, tiderl):
    (tmp_path / "mine.py").write_text(WORLD)
    (flag := tmp_path / "flag").touch()
    given = make_study(methods=("rr",), source=f"{tmp_path}/mine.py:world", parameters={"broken": str(flag)})
    given["experiment"][0]["grid"]["method"] = {r"$\nonsense$ <b>": "rr"}
    assert sweep(given, tmp_path / "out", workers=1).runs["error"].is_null().to_list() == [True, False]
    assert "1 failed" in tiderl("report out", status=1)
    page = (tmp_path / "out" / "report.html").read_text()
    assert "1 of 2" in page and "&lt;script&gt;" in page and "<script>" not in page and "<b>" not in page
    flag.unlink()
    assert sweep(given, tmp_path / "out", workers=1).computed == 1
    assert store.load_results(tmp_path / "out").failed == 0
    (tmp_path / "mine.py").write_text(WORLD + "# edited\n")
    assert sweep(given, tmp_path / "out", workers=1).computed == 2


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
@pytest.mark.parametrize(("signal_name", "workers"), [("SIGKILL", 1), ("SIGINT", 2)])
def test_a_study_resumes_after_a_signal(tmp_path, slow_study, signal_name, workers):
    path, expected = slow_study
    with subprocess.Popen(build_command("tiderl", "sweep", path, "--out", tmp_path, "--workers", workers)) as process:
        wait_until(lambda: any(tmp_path.glob("journal/[!.]*.json")))
        process.send_signal(getattr(signal, signal_name))
    missing = store.load_results(tmp_path).failed
    resumed = sweep(path, tmp_path, workers=1)
    assert 0 < missing == resumed.computed < 16
    assert_same(resumed, expected)


def test_a_plan_cut_short_by_ctrl_c_is_not_stored(tmp_path, monkeypatch):
    def interrupt(fraction):
        if fraction > 0:
            raise KeyboardInterrupt

    monkeypatch.setattr("tiderl.studies.executors.run_batch", lambda batch, _: runs.run_batch(batch, interrupt))
    with pytest.raises(KeyboardInterrupt):
        sweep({"experiment": [{"name": "a", "job": "plan", "settings": {"source": "tiger"}}]}, tmp_path)
    assert store.load_results(tmp_path).runs["error"].to_list() == [store.NOT_RUN]


def test_a_study_resumes_after_a_full_disk(tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    def fill_the_disk(fraction):
        if fraction > 0:
            monkeypatch.setattr(os, "fsync", raise_disk_full)

    with pytest.raises(InputError, match="no space left"):
        sweep(make_study(), tmp_path / "a", workers=1, progress=fill_the_disk)
    monkeypatch.undo()
    resumed = sweep(make_study(), tmp_path / "a", workers=1)
    assert resumed.computed == 3
    assert_same(resumed, sweep(make_study(), tmp_path / "b", workers=1))


def test_dask_gives_the_local_result_though_a_worker_is_killed(tmp_path, slow_study):
    distributed = pytest.importorskip("distributed")
    path, expected = slow_study
    where, common = tmp_path / "scheduler.json", ("--host", "127.0.0.1", "--no-dashboard")
    common += ("--dashboard-address", "127.0.0.1:0", "--scheduler-file", where)
    processes = [subprocess.Popen(build_command("dask", "scheduler", "--port", 0, *common), cwd=tmp_path)]
    try:
        wait_until(lambda: where.exists() and where.read_text().endswith("}"))
        worker = build_command("dask", "worker", "--nthreads", 1, "--no-nanny", *common)
        processes += [subprocess.Popen(worker, cwd=tmp_path) for _ in range(2)]
        address = json.loads(where.read_text())["address"]
        with distributed.Client(address, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=120)
            assert_same(
                sweep(make_study(), tmp_path / "a", executor=client), sweep(make_study(), tmp_path / "b", workers=1)
            )
            assert client.status == "running"

        def kill_one(fraction):
            if fraction > 0.2:
                processes[1].kill()

        assert_same(sweep(path, tmp_path / "out", executor=address, progress=kill_one), expected)
        assert processes[1].wait(10) != 0
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_a_worker_without_the_users_file_gets_a_copy(tmp_path, slow_study):
    expected = slow_study[1]
    ((key, setting),) = expected.study.settings.items()
    (run,), _ = runs.run_batch(runs.RunBatch([(key, 3)], {key: setting}, str(tmp_path), {"mine.py": WORLD.encode()}, 1))
    assert run.summary["value"] == expected.runs["value"][3]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("signal_name", ["SIGKILL", "SIGTERM"])
def test_a_killed_sweep_leaves_no_workers_and_no_temporary_files(tmp_path, signal_name):
    (tmp_path / "mine.py").write_text(STUCK)
    (tmp_path / "study.toml").write_text(SLOW.replace("parameters.pause = 0.1", f"parameters.directory = '{tmp_path}'"))
    (scratch := tmp_path / "scratch").mkdir()
    arguments = build_command("tiderl", "sweep", "study.toml", "--workers", 2)
    with subprocess.Popen(arguments, cwd=tmp_path, env=os.environ | {"TMPDIR": str(scratch)}) as process:
        wait_until(lambda: len(list(tmp_path.glob("*.pid"))) == 2)
        assert len(list(scratch.rglob("copy*"))) == 2
        process.send_signal(getattr(signal, signal_name))

    def is_running(pid):
        with contextlib.suppress(OSError):
            return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"

    wait_until(lambda: not any(is_running(path.stem) for path in tmp_path.glob("*.pid")))
    assert not list(scratch.iterdir())


@pytest.mark.parametrize(
    "damage", [lambda old: old[:100], lambda old: b"\xff\0" * 9, lambda old: b"", lambda old: b"[]"]
)
def test_a_damaged_journal_file_costs_only_its_own_runs(tmp_path, damage):
    sweep(make_study(methods=("rr",)), tmp_path, workers=1)
    before = set(tmp_path.glob("journal/*.json"))
    expected = sweep(make_study(), tmp_path, workers=1)
    path = min(set(tmp_path.glob("journal/*.json")) - before)
    lost = len(json.loads(path.read_bytes())["runs"])
    path.write_bytes(damage(path.read_bytes()))
    assert store.load_results(tmp_path).failed == lost
    recovered = sweep(make_study(), tmp_path, workers=1)
    assert (recovered.computed, recovered.damaged) == (lost, (path.name,))
    assert_same(recovered, expected)


def test_a_stored_controller_is_whole(tmp_path):
    part = {"name": "a", "job": "plan", "settings": {"source": "tiger", "nodes": 3, "effort": 0.05}}
    sweep({"experiment": [part]}, tmp_path)
    results = store.load_results(tmp_path)
    policy = results.policy_of("a")
    assert policy.nodes == 3
    assert api.evaluate("tiger", policy) == pytest.approx(results.runs["value"][0], abs=1e-9)
    with pytest.raises(InputError, match="no whole policy"):
        results.policy_of("a", seed=5)


def test_a_users_schedule_and_learner_run_and_are_part_of_the_key(tmp_path):
    (tmp_path / "mine.py").write_text(OWN)
    (tmp_path / "study.toml").write_text(SLOW.replace("16", "2").replace("mine.py:world", "grid"))
    text = (tmp_path / "study.toml").read_text()
    (tmp_path / "study.toml").write_text(
        text.replace("parameters.pause = 0.1", 'method = "mine.py:Third", solver = "mine.py:Left"')
    )
    results = sweep(tmp_path / "study.toml", tmp_path / "out", workers=1)
    assert results.runs["retrainings"].to_list() == [1, 1]
    assert (results.policy_of("slow").probabilities[0, :, 0] > 0.9).all()
    (tmp_path / "mine.py").write_text(OWN.replace("% 3", "% 2"))
    assert sweep(tmp_path / "study.toml", tmp_path / "out", workers=1).runs["retrainings"].to_list() == [2, 2]


def test_a_directory_of_version_1_opens_reports_and_resumes(tmp_path):
    directory = shutil.copytree(VERSION1 / "results", tmp_path / "results")
    old = store.load_results(directory)
    assert_frame_equal(old.runs, pl.read_parquet(directory / "runs.parquet"))
    assert_frame_equal(old.curves, pl.read_parquet(directory / "curves.parquet"))
    assert all(np.shape(run.policy["probabilities"])[0] == 1 for run in old.records.values())
    assert "Paired differences" in report(directory).read_text("utf-8")
    # Episodes were cut after 50 steps then, and now follow the discount, so those runs must not be reused.
    resumed = sweep(VERSION1 / "study.toml", directory, workers=1)
    assert_same(resumed, sweep(VERSION1 / "study.toml", tmp_path / "fresh", workers=1))
    assert (resumed.runs["steps"] > old.runs["steps"]).all()
    assert not (directory / "report.html").exists()


def test_a_directory_of_version_2_opens_with_its_policies_and_resumes(tmp_path):
    directory = shutil.copytree(VERSION2 / "results", tmp_path / "results")
    stored = store.load_results(directory)
    assert_frame_equal(stored.runs, pl.read_parquet(directory / "runs.parquet"))
    assert_frame_equal(stored.curves, pl.read_parquet(directory / "curves.parquet"))
    assert stored.policy_of("methods").probabilities.sum(axis=-1) == pytest.approx(1)
    assert "Paired differences" in report(directory).read_text("utf-8")
    assert sweep(VERSION2 / "study.toml", directory, workers=1).computed == 4
    assert all((directory / "journal" / path.name).exists() for path in VERSION2.glob("results/journal/*"))


def test_workers_and_an_executor_do_not_go_together(tmp_path):
    with pytest.raises(InputError, match="workers does not apply"):
        sweep(make_study(), tmp_path, workers=2, executor="anything")
    with pytest.raises(InputError, match="executor must be"):
        sweep(make_study(), tmp_path, executor=2)
