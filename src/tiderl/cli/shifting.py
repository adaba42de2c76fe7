"""The commands for simulated worlds that shift."""

from typing import Annotated

import tiderl as td
from tiderl._base import limits
from tiderl._base.errors import require_count
from tiderl._base.progress import Progress, show_progress
from tiderl.cli import options
from tiderl.cli.options import (
    Delay,
    Discount,
    Exploration,
    MemoryOption,
    Parameters,
    Plot,
    Save,
    Seed,
    WorldArgument,
    declare_option,
)
from tiderl.cli.output import JsonOption, WorkersOption, output_result
lazy from tiderl._base.parallel import map_seeds
lazy from tiderl.performative.loop import Retraining
lazy from tiderl.performative.runs import RetrainingRuns

Period = Annotated[int | None, declare_option("The number of phases of the policy: 1.", show=False)]
Regularization = Annotated[
    float | None,
    declare_option(
        "The weight of the penalty on the squared occupancy. By default it scales with the rewards.", show=False
    ),
]
Growth = Annotated[
    float | None, declare_option("The factor by which MDRR's share grows from round to round: 1.1.", show=False)
]
_SOLVERS = (
    "newton, anticipating, cautious, ftrl, rga, or your own as FILE.py:NAME. "
    "For hidden state: gradient, anticipating, learn, pasql or plan."
)


def retrain(
    world: WorldArgument,
    method: Annotated[
        str | None, declare_option("pooled (the default), rr, drr, mdrr, or FILE.py:NAME.", show=False)
    ] = None,
    solver: Annotated[str | None, declare_option(_SOLVERS, show=False)] = None,
    rounds: Annotated[int | None, declare_option("How many deployments: 300.", show=False)] = None,
    episodes: Annotated[
        int | None, declare_option("Episodes a round: 1000. With 0 the model is known.", show=False)
    ] = None,
    samples: Annotated[
        int | None, declare_option("Independent samples a round, in place of episodes.", show=False)
    ] = None,
    regularization: Regularization = None,
    exploration: Exploration = None,
    delay: Delay = None,
    growth: Growth = None,
    horizon: Annotated[
        int | None, declare_option("Cut episodes after so many steps: 5 / (1 - discount).", show=False)
    ] = None,
    overlap: Annotated[
        float | None, declare_option("The largest ratio to the behavior's occupancy: 10.", show=False)
    ] = None,
    exact_behavior: Annotated[
        bool, declare_option("Know the behavior's occupancy exactly.", "--exact-behavior")
    ] = False,
    exact_shares: Annotated[bool, declare_option("Draw MDRR's samples in its own shares.", "--exact-shares")] = False,
    step_size: Annotated[float | None, declare_option("Of the solver rga.", show=False)] = None,
    risk: Annotated[
        float | None, declare_option("Of the solver cautious: the share of value at risk: 0.01.", show=False)
    ] = None,
    period: Period = None,
    memory: MemoryOption = None,
    discount: Discount = None,
    settings: Parameters = None,
    seeds: Annotated[int, declare_option("How many runs. Their means are reported.")] = 1,
    seed: Seed = 0,
    workers: WorkersOption = None,
    save: Save = None,
    plot: Plot = None,
    as_json: JsonOption = False,
) -> None:
    """Retrain in a world that responds to the policy, and see where that ends. --save writes the first run's policy."""
    options.check_outputs([], save, plot)
    require_count("seeds", seeds, 1, limits.RUNS)
    parameters = options.parse_parameters(settings)
    arguments = options.drop_unset(
        method=method,
        solver=solver,
        rounds=rounds,
        episodes=episodes,
        samples=samples,
        regularization=regularization,
        exploration=exploration,
        delay=delay,
        growth=growth,
        horizon=horizon,
        overlap=overlap,
        exact_behavior=exact_behavior,
        exact_shares=exact_shares,
        step_size=step_size,
        risk=risk,
        period=period,
        memory=memory,
    )

    def run_seed(seed: int, report: Progress) -> Retraining:
        return td.retrain(td.load_world(world, seed, discount, **parameters), seed=seed, progress=report, **arguments)

    with show_progress("Retraining") as progress:
        runs = map_seeds(run_seed, range(seed, seed + seeds), workers, progress, processes=True)
    output_result(RetrainingRuns(runs), as_json, ", ".join(filter(None, (world, method, solver))), save, plot)


def optimum(
    world: WorldArgument,
    rounds: Annotated[
        int | None, declare_option("Maximise the total of so many rounds, as the world adapts.", show=False)
    ] = None,
    period: Period = None,
    memory: MemoryOption = None,
    effort: Annotated[float | None, declare_option("Scales the number of starts and of probes: 1.", show=False)] = None,
    discount: Discount = None,
    settings: Parameters = None,
    seed: Seed = 0,
    save: Save = None,
    plot: Plot = None,
    as_json: JsonOption = False,
) -> None:
    """Find the policy that is best once the world has got used to it."""
    options.check_outputs([], save, plot)
    loaded_world = td.load_world(world, seed, discount, **options.parse_parameters(settings))
    arguments = options.drop_unset(rounds=rounds, period=period, memory=memory, effort=effort)
    with show_progress("Searching") as progress:
        result = td.optimum(loaded_world, seed=seed, progress=progress, **arguments)
    output_result(result, as_json, world, save, plot)


def stable_point(
    world: WorldArgument,
    regularization: Annotated[
        float | None, declare_option("The weight of the penalty on the squared occupancy: 0.", show=False)
    ] = None,
    exploration: Annotated[float | None, declare_option("The share of uniform actions: 0.", show=False)] = None,
    discount: Discount = None,
    settings: Parameters = None,
    seed: Seed = 0,
    save: Save = None,
    plot: Plot = None,
    as_json: JsonOption = False,
) -> None:
    """Find where retraining ends: a policy that is the best response to the world that it causes."""
    options.check_outputs([], save, plot)
    loaded_world = td.load_world(world, seed, discount, **options.parse_parameters(settings))
    result = td.stable_point(loaded_world, **options.drop_unset(regularization=regularization, exploration=exploration))
    output_result(result, as_json, world, save, plot)


def advise(
    world: WorldArgument,
    regularization: Regularization = None,
    delay: Annotated[int | None, declare_option("The delay with which to try drr and mdrr: 3.", show=False)] = None,
    growth: Growth = None,
    radius: Annotated[
        float | None, declare_option("How near the theorems should promise to get: 0.1.", show=False)
    ] = None,
    rounds: Annotated[int | None, declare_option("The length of each run of the search: 300.", show=False)] = None,
    discount: Discount = None,
    settings: Parameters = None,
    seed: Seed = 0,
    plot: Plot = None,
    as_json: JsonOption = False,
) -> None:
    """Advise on a schedule: what the theorems ask for, and what works on this world."""
    options.check_outputs([], None, plot)
    loaded_world = td.load_world(world, seed, discount, **options.parse_parameters(settings))
    arguments = options.drop_unset(
        regularization=regularization, delay=delay, growth=growth, radius=radius, rounds=rounds
    )
    with show_progress("Searching") as progress:
        advice = td.advise(loaded_world, seed=seed, progress=progress, **arguments)
    output_result(advice, as_json, plot=plot)


COMMANDS = [retrain, optimum, stable_point, advise]
