import copy
import importlib
import pkgutil
import subprocess
import sys
import time

import numpy as np
import pytest
from random_models import make_random_mdp

import tiderl as td
from tiderl._base import clock
from tiderl._jit import compiler, decorators
from tiderl.performative.quadratic.first_order import run_pdhg
from tiderl.performative.quadratic.problem import build_problem


def find_tiered_kernels():
    names = [found.name for found in pkgutil.walk_packages(td.__path__, "tiderl.")]
    values = [value for name in names for value in vars(importlib.import_module(name)).values()]
    return {value for value in values if isinstance(value, decorators._DeferredKernel)}


def to_bits(value):
    if isinstance(value, tuple):
        return [to_bits(part) for part in value]
    return np.asarray(value).tobytes() if isinstance(value, np.ndarray | np.floating | float) else value


def copy_value(value, copies):
    """`copies` maps each array's memory to its copy, so that an array that is passed twice stays one array."""
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(copy_value(part, copies) for part in value)
    if not np.ndim(value):
        return copy.copy(value)
    array = np.frombuffer(bytearray(value), value.dtype).reshape(value.shape)
    return copies.setdefault((value.ctypes.data, value.shape, value.dtype), array)


def make_random_model(seed):
    random = np.random.default_rng(seed)
    transitions = random.dirichlet(np.full(7, 0.5), (7, 3)) * (random.random((7, 3, 7)) < 0.6) + np.eye(7)[:, None] / 3
    transitions /= transitions.sum(axis=2, keepdims=True)
    return td.Model.from_arrays(transitions, random.normal(size=(7, 3)), discount=0.9, emissions=np.arange(7) % 3)


def list_walk_outcomes(state, action):
    """A random walk to state 0. A jump may end in state -1, whose cost is infinite."""
    if action == "wait" or state < 0:
        yield 1, state, 1
    else:
        yield 0.5, state - 1, 1, state == 1
        yield 0.5, -1 if action == "jump" else min(state + 1, 5), 1


def test_tiered_kernels_give_identical_bits_in_both_tiers(monkeypatch):
    """Otherwise a result would depend on what the process had done before."""
    unchecked = find_tiered_kernels()

    def wrap_kernel(kernel):
        def compare_tiers(*arguments):
            copies = copy_value(arguments, {})
            with np.errstate(all="ignore"):
                expected = kernel.py_func(*copies)
            result = compiler.get_dispatcher(kernel)(*arguments)
            assert to_bits((result, arguments)) == to_bits((expected, copies)), kernel.__name__
            unchecked.discard(kernel)
            return result

        return compare_tiers

    for kernel in list(unchecked):
        monkeypatch.setattr(kernel, "__call__", wrap_kernel(kernel))
    model = make_random_model(0)
    td.evaluate(model, td.plan(model, effort=0.002).policy)
    td.evaluate(model.replace(horizon=4), td.plan(model.replace(horizon=4), effort=0.002).policy)
    td.evaluate(model, "uniform")
    td.pasql_limit(model)
    td.pasql({"state": [0, 1, 0], "action": [0] * 3, "reward": [1] * 3}, discount=0.9, memory="window:2")
    td.rollout(model)
    td.retrain("grid", rounds=3)
    td.optimum("pricing")
    td.plan("gym:FrozenLake-v1", discount=1, horizon="none")
    td.plan(td.Model.from_function(list_walk_outcomes, 3, ["wait", "walk", "jump"], costs=True))
    td.plan("gym:FrozenLake-v1", criterion="average", horizon="none")
    visible = make_random_mdp(4, 12)[0]
    run_pdhg(build_problem(visible.mdp, visible.start, 0.1, 1.5 * td.occupancy(visible), 0.9), None)
    customer, week = np.indices((20, 4)).reshape(2, -1)
    log = {"customer": [f"c{index}" for index in customer], "week": week, "state": week % 2, "action": customer % 2}
    log["reward"] = np.sin(week + customer)
    td.Retrainer(0.9).update(log, {"deployment": "week"})
    td.Retrainer(0.9, solver="newton").update(log, {"deployment": "week"})
    assert not {f"{kernel.__module__}.{kernel.__name__}" for kernel in unchecked}


def test_a_small_model_needs_no_compiler():
    script = "import sys, tiderl; tiderl.load('tiger').mdp; print('numba' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["False"]


def test_clock_resumes_after_the_outermost_pause(monkeypatch):
    now = [100.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    timer = clock.PausableClock()
    with timer.pause():
        with timer.pause():
            now[0] += 5
        now[0] += 2
        assert timer.get_time() == 100
    now[0] += 1
    assert timer.get_time() == pytest.approx(101)
