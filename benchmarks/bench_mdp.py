"""`plan` on large MDPs beside Storm, QuantEcon, SciPy and HiGHS: `python benchmarks/bench_mdp.py [SECTION ...]`.

Every solver runs on one core, to a relative error of about 1e-6. No time includes building the model.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import stormpy
from families import FAMILIES
from mdp_families import LARGE_FAMILIES, to_storm
from quantecon.markov import DiscreteDP
from scipy import optimize, sparse
from threadpoolctl import threadpool_limits
from timing import (
    SHARED_MODELS,
    print_comparison,
    print_comparison_header,
    print_growth,
    print_growth_header,
    time_best,
    time_once,
)

import tiderl as td

# The file, its constants, the direction, the reward (None for a probability), the goal, and the reference value.
QCOMP_CASES = [
    ("consensus.4", "K=4", "max", None, '"finished" & !"agree"', 0.156073063988),
    ("consensus.4", "K=4", "min", "steps", '"finished"', 768),
    ("firewire.false", "delay=36,deadline=200", "max", "time", '"done"', 365),
    ("firewire.false", "delay=36,deadline=200", "min", "time", '"done"', 138.25),
    ("zeroconf", "N=1000,K=4,reset=false", "max", None, "l=4 & ip=1", 3.6937735268e-5),
    ("wlan.4", "COL=0", "min", "cost", "s1=12 & s2=12", 7625),
    ("wlan.4", "COL=0", "max", "time", "s1=12 & s2=12", 3883.4978474),
    ("csma.3-4", "", "max", "time", '"all_delivered"', 116.81825583),
]
SMALL_CASES = [
    ("grid", 16, 0.9),
    ("grid", 1024, 0.99),
    ("random", 1000, 0.99),
    ("dense", 300, 0.99),
    ("chain", 1000, 0.9),
]


def time_plan(model, expected, **options):
    """Time `plan` on copies of the model, which have nothing cached, and check its value."""
    values = []
    seconds = time_best(lambda: values.append(td.plan(model.with_parts(), **options).value))
    assert expected is None or np.isclose(values[0], expected, rtol=1e-4, atol=0), (values[0], expected)
    return seconds


def time_solver(solve):
    """Return a solver's result and its time: that of one call if it is slow, and otherwise the best of several."""
    results = []
    seconds = time_once(lambda: results.append(solve()))
    return results[0], seconds if seconds > 1 else min(seconds, time_best(solve))


def check_with_storm(model, formula):
    return stormpy.model_checking(model, formula, environment=stormpy.environments.sound())


def measure_qcomp():
    print_comparison_header("Reachability and total reward")
    for name, constants, direction, reward, goal, expected in QCOMP_CASES:
        program = stormpy.parse_prism_program(str(SHARED_MODELS / "prism" / f"{name}.prism"))
        program = stormpy.instantiate_constants(program, constants)[0] if constants else program
        operator = f'R{{"{reward}"}}{direction}' if reward else f"P{direction}"
        formulas = stormpy.parse_properties(f"{operator}=? [F {goal}]", program)
        storm_model = stormpy.build_model(program, formulas)
        is_goal = stormpy.model_checking(storm_model, stormpy.parse_property(goal, program))
        storm_model.labeling.add_label("goal")
        storm_model.labeling.set_states("goal", is_goal.get_truth_values_vector())
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "model.umb")
            stormpy.io.export_to_umb(storm_model, path)
            model = td.load(path, goal="goal", reward=reward, costs=direction == "min")
        _, seconds = time_solver(lambda: check_with_storm(storm_model, formulas[0]))  # noqa: B023
        print_comparison(
            f"{name}, {operator}, {len(model.states):,} states", time_plan(model, expected), {"Storm": seconds}, 2
        )


def compare_with_quantecon(name, arrays, discount):
    transitions, rewards, start = arrays
    problem = DiscreteDP(rewards.ravel(), transitions, discount, *np.divmod(np.arange(rewards.size), rewards.shape[1]))
    problem.solve("mpi", max_iter=1)  # compiles its kernels
    result, seconds = time_solver(lambda: problem.solve("mpi", epsilon=1e-6 / (1 - discount), max_iter=10**5))
    ours = time_plan(td.Model.from_arrays(*arrays, discount), start @ result.v)
    print_comparison(f"{name}, {len(start):,} states, γ {discount}", ours, {"QuantEcon mpi": seconds}, 2)


def measure_discounted():
    print_comparison_header("Discounted")
    for name, (build_arrays, state_count) in LARGE_FAMILIES.items():
        for discount in (0.95, 0.999):
            compare_with_quantecon(name, build_arrays(state_count), discount)


def measure_small():
    print_comparison_header("Small and discounted")
    for name, state_count, discount in SMALL_CASES:
        compare_with_quantecon(name, FAMILIES[name](state_count), discount)


def measure_growth():
    print_growth_header("Discounted, γ 0.95")
    for name, (build_arrays, state_count) in LARGE_FAMILIES.items():
        models = (td.Model.from_arrays(*build_arrays(count), 0.95) for count in (state_count // 10, state_count))
        print_growth(f"{name}, {state_count // 10:,} states", *(time_plan(model, None) for model in models))


def iterate_relative_values(transitions, rewards):
    """Return the gain by relative value iteration. The step of 0.9 makes every chain aperiodic."""
    values = np.zeros(len(rewards))
    while True:
        change = (rewards + (transitions @ values).reshape(rewards.shape)).max(axis=1) - values
        if np.ptp(change) <= 1e-6 * abs(change.mean()):
            return change.mean()
        values += 0.9 * (change - change[0])


def measure_average():
    """The families that mix slowly are left out: value iteration takes more than 10,000 sweeps on them."""
    print_comparison_header("Long-run average")
    formula = stormpy.parse_property("Rmax=? [LRA]")
    for name in ("lost sales", "random"):
        build_arrays, state_count = LARGE_FAMILIES[name]
        transitions, rewards, start = build_arrays(state_count)
        rewards = rewards - rewards.min() * (rewards.min() < 0)  # Storm needs rewards that are not negative
        storm_model = to_storm(transitions, rewards)
        gain, scipy_seconds = time_solver(lambda: iterate_relative_values(transitions, rewards))  # noqa: B023
        _, storm_seconds = time_solver(lambda: check_with_storm(storm_model, formula))  # noqa: B023
        ours = time_plan(td.Model.from_arrays(transitions, rewards, start, 1), gain, criterion="average")
        print_comparison(f"{name}, {len(start):,} states", ours, {"SciPy value iteration": scipy_seconds}, 2)
        print_comparison("", ours, {"Storm": storm_seconds}, 2)


def compare_with_highs(name, arrays, constraint_count, timeout=10):
    """Each cost is random, with a limit 15% below its value under the unconstrained optimum."""
    transitions, rewards, start = arrays
    model = td.Model.from_arrays(*arrays, 0.95)
    costs = np.random.default_rng(0).random((constraint_count, *rewards.shape))
    limits = 0.85 * np.tensordot(costs, td.occupancy(model, td.plan(model).policy))
    flow = sparse.kron(sparse.eye_array(len(start)), np.ones((1, rewards.shape[1]))) - 0.95 * transitions.T
    scale = len(start)  # brings the occupancies near 1, as the tolerances of HiGHS assume
    program = (-rewards.ravel(), costs.reshape(constraint_count, -1), scale * limits, flow, scale * start)
    times = {}
    expected = None
    for method in ("highs-ipm", "highs-ds"):
        options = {"time_limit": min([timeout, *times.values()])}
        result, seconds = time_solver(lambda: optimize.linprog(*program, method=method, options=options))  # noqa: B023
        if result.success:
            times[method] = seconds
            expected = -result.fun / scale
    ours = time_plan(model, expected, constraints=list(zip(costs, limits, strict=True)))
    print_comparison(f"{name}, {constraint_count} constraints", ours, times or {"HiGHS, stopped at": timeout}, 10)


def measure_constraints():
    print_comparison_header("Constrained, 10,000 states, γ 0.95")
    for name, constraint_count in (("grid", 1), ("grid", 3), ("queues", 3), ("stock", 3), ("random", 3)):
        compare_with_highs(name, FAMILIES[name](10_000), constraint_count)


SECTIONS = {
    "qcomp": measure_qcomp,
    "discounted": measure_discounted,
    "small": measure_small,
    "growth": measure_growth,
    "average": measure_average,
    "constraints": measure_constraints,
}

if __name__ == "__main__":
    with threadpool_limits(1):
        for section in sys.argv[1:] or SECTIONS:
            SECTIONS[section]()
