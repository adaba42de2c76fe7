"""The best response beside general QP solvers, called directly on matrices that are built beforehand.

Arguments select what runs: `quick` (up to 1,000 states), `cold`, `warm`, `bounded`, or the names of families.
"""

import sys
from functools import partial
from itertools import cycle

import clarabel
import numpy as np
import piqp
from families import FAMILIES
from scipy import sparse
from timing import (
    format_ratio,
    format_seconds,
    format_target,
    print_comparison,
    print_comparison_header,
    print_header,
    print_row,
    time_best,
    time_once,
)

import tiderl as td
from tiderl.examples import routing

REGULARIZATION = 0.1
DISCOUNTS = (0.9, 0.99, 0.999)
SEED = 7  # the solver was tuned on seeds 2 to 5
UNTUNED = ("routing with resets",)
# Past these sizes, and on grids of 100,000 states at more than one discount, the peers would take minutes.
MAX_STATES = {"random": 1000, "dense": 100, "ladders": 10_000, "restart": 10_000, "queues": 10_000, "stock": 10_000}
PLANAR = ("grid", "grid with resets", "routing with resets")
WARM = [("grid", 16, 0.9), ("grid", 1024, 0.999), ("grid", 10_000, 0.9), ("chain", 10_000, 0.99), ("random", 16, 0.99)]


def build_routing_with_resets(states, discount):
    """The streets of `routing`, where any step may send the driver back to the first corner."""
    grid_model = routing(round(states**0.5)).model
    outcomes = grid_model.table
    state, action = np.divmod(np.append(outcomes.rows, np.arange(grid_model.rewards.size)), 4)
    resets = np.zeros(grid_model.rewards.size, int)
    return td.Model.from_outcomes(
        state=state,
        action=action,
        next_state=np.append(outcomes.target, resets),
        probability=np.append(0.999 * outcomes.weight, resets + 0.001),
        reward=-0.1,
        ends=np.append(outcomes.ends, resets > 0),
        states=len(grid_model.states),
        actions=4,
        start=grid_model.start,
        discount=discount,
    )


class QuadraticProgram:
    """Minimise `cost·d + d·square·d / 2` with `flow d = start` and d ≥ 0."""

    def __init__(self, model):
        self.count = model.rewards.size
        outflow = sparse.kron(sparse.eye(len(model.states)), np.ones((4, 1)))
        identity = sparse.eye(self.count)
        mdp = model.mdp
        inflow = sparse.csr_array((mdp.weight, mdp.target, mdp.offsets), outflow.shape)
        self.flow = sparse.csc_matrix((outflow - inflow).T)
        self.rows = sparse.csc_matrix(sparse.vstack([self.flow, -identity]))
        self.square = sparse.csc_matrix(REGULARIZATION * identity)
        self.cost = -model.rewards.ravel()
        self.start = model.start.copy()


class Piqp:
    name = "PIQP"

    def solve_cold(self, program):
        self.solver = piqp.SparseSolver()
        self.solver.setup(
            program.square, program.cost, program.flow, program.start, None, None, None, np.zeros(program.count), None
        )
        assert self.solver.solve() == piqp.PIQP_SOLVED

    def solve_warm(self, program):
        self.solver.update(c=program.cost, A=program.flow)
        assert self.solver.solve() == piqp.PIQP_SOLVED

    def get_objective(self):
        return -self.solver.result.info.primal_obj


class Clarabel:
    """It is the faster of the two only where the factor is dense."""

    name = "Clarabel"

    def solve_cold(self, program):
        settings = clarabel.DefaultSettings()
        settings.verbose = False
        cones = [clarabel.ZeroConeT(len(program.start)), clarabel.NonnegativeConeT(program.count)]
        bounds = np.append(program.start, np.zeros(program.count))
        self.solution = clarabel.DefaultSolver(
            program.square, program.cost, program.rows, bounds, cones, settings
        ).solve()

    def get_objective(self):
        return -self.solution.obj_val


def build_model(family, states, discount):
    if family == "routing with resets":
        return build_routing_with_resets(states, discount)
    return td.Model.from_arrays(*FAMILIES[family](states, SEED), discount)


def perturb_model(model):
    """Every reward and every probability moves at random, by about 0.1% of itself."""
    random = np.random.default_rng(0)
    transitions = model.transitions
    transitions.data *= random.normal(1, 1e-3, transitions.nnz)
    transitions = sparse.diags_array(1 / transitions.sum(axis=1)) @ transitions
    return model.replace(transitions=transitions, rewards=model.rewards * random.normal(1, 1e-3, model.rewards.shape))


def measure_time(job, states):
    return time_best(job, budget=0.03) if states <= 1000 else time_once(job)


def measure_cold_start(family, states, discount):
    """Our time, and the fastest peer's over ours. Both must reach the same objective."""
    model = build_model(family, states, discount)
    result = td.best_response(model, REGULARIZATION)
    assert max(result.duality_gap, result.flow_residual) < 1e-9
    objective = result.value - REGULARIZATION / 2 * np.square(result.occupancy).sum()
    ours = measure_time(partial(td.best_response, model, REGULARIZATION), states)
    times = []
    for peer in [Piqp(), Clarabel()] if family in ("random", "dense") else [Piqp()]:
        times.append(
            measure_time(
                partial(peer.solve_cold, QuadraticProgram(model)), states if family != "random" else 10 * states
            )
        )
        assert abs(peer.get_objective() - objective) <= 1e-5 * (1 + abs(objective))
    ratio = min(times) / ours
    return format_target(f"{format_seconds(ours)}, {format_ratio(ratio)}", ratio >= 2)


def print_cold_rows(family, max_states):
    for states in (30, 100, 1000, 10_000, 100_000):
        if states <= min(max_states, MAX_STATES.get(family, max_states)):
            slow = states == 100_000 and family in PLANAR
            if not slow or family == "grid with resets":
                cells = [
                    measure_cold_start(family, states, discount) if discount == 0.99 or not slow else ""
                    for discount in DISCOUNTS
                ]
                print_row(family + " (not tuned on)" * (family in UNTUNED), f"{states:,}", *cells)


def print_warm_row(family, states, discount):
    model = build_model(family, states, discount)
    perturbed = perturb_model(model)
    first = td.best_response(model, REGULARIZATION)
    ours = time_best(partial(td.best_response, perturbed, REGULARIZATION, warm_start=first))
    peer = Piqp()
    peer.solve_cold(QuadraticProgram(model))
    programs = cycle([QuadraticProgram(perturbed), QuadraticProgram(model)])
    print_comparison(
        f"{family} {states:,}, γ {discount}",
        ours,
        {peer.name: measure_time(lambda: peer.solve_warm(next(programs)), states)},
        10,
    )


def print_bounded_rows(states):
    """No peer is shown: their factor of a random model of this size is dense."""
    print_header("Random model, upper bounds", "Discount", "Time", "Target", "Flow residual", "Duality gap")
    for ratio, discount in [(1.5, 0.9), (3, 0.99), (10, 0.9)]:
        model = build_model("random", states, discount)
        solve = partial(td.best_response, model, REGULARIZATION, upper=ratio * td.occupancy(model))
        results = []
        seconds = time_once(lambda solve=solve, results=results: results.append(solve()))
        checks = f"{results[0].flow_residual:.0e}", f"{results[0].duality_gap:.0e}"
        print_row(
            f"{states:,} states, {ratio} times uniform",
            str(discount),
            format_seconds(seconds),
            format_target("6 s", seconds <= 6),
            *checks,
        )


def main(arguments):
    tables = [name for name in ("cold", "warm", "bounded") if name in arguments] or ["cold", "warm", "bounded"]
    max_states = 1000 if "quick" in arguments else 100_000
    all_families = [*FAMILIES, "routing with resets"]
    families = [family for family in all_families if family in arguments] or all_families
    if "cold" in tables:
        print_header(
            "Cold: our time, and the peer's over it (target 2×)", "States", *(f"γ {discount}" for discount in DISCOUNTS)
        )
        for family in families:
            print_cold_rows(family, max_states)
    if "warm" in tables:
        print_comparison_header("Warm, after a change of 0.1%")
        for family, states, discount in WARM:
            if family in families and states <= max_states:
                print_warm_row(family, states, discount)
    if "bounded" in tables:
        small = build_model("random", 2000, 0.9)
        td.best_response(small, 10, upper=1.5 * td.occupancy(small))  # Compiles the kernels.
        print_bounded_rows(2000 if "quick" in arguments else 20_000)


main(sys.argv[1:])
