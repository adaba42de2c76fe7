"""The verbs for a simulated world that responds to the policy."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any, Concatenate, Literal, cast

from tiderl._base import limits
from tiderl._base.errors import ConvergenceError, InputError, require_count, require_number, unwrap_interrupts
from tiderl._base.progress import Progress, ignore_progress
from tiderl._jit.random_streams import create_generator
from tiderl.api.sources import load_model, load_world, resolve_algorithm
from tiderl.core.learner import RunConfig
from tiderl.core.policy.memory import Memory, MemoryLike, UnconstrainedEnvironment
from tiderl.core.policy.policy import TablePolicy, require_period
from tiderl.performative import advice, loop, stable
from tiderl.performative import best_response as response
from tiderl.performative.algorithms import SOLVERS, Algorithms, ScheduleLike, SolverLike, build_algorithms
from tiderl.performative.loop import Retraining
from tiderl.performative.optimum.result import Optimum
from tiderl.performative.optimum.solver import find_optimum, format_optimum_hint, probe_better_value
from tiderl.performative.quadratic.problem import extract_policy
from tiderl.performative.regularization import compute_world_regularization
from tiderl.performative.round_buffer import RoundBuffer
from tiderl.performative.schedules import MDRR, Pooled, Published
from tiderl.performative.solvers.anticipating import Anticipating
from tiderl.performative.solvers.hidden_state import HIDDEN_STATE_SOLVERS
from tiderl.performative.solvers.occupancy_solver import require_plain_mdp
from tiderl.performative.solvers.regularized import Newton
from tiderl.performative.world import World
from tiderl.simulation.episodes import resolve_episode_length

DEFAULT_EPISODES = 1000
_ALGORITHM_SETTINGS = (
    "regularization",
    "exploration",
    "delay",
    "growth",
    "overlap",
    "step_size",
    "risk",
    "baseline",
)
_PLANNING_ROUNDS = 100  # The rounds of retraining that define the stable policy under hidden state.
_PROBE_CALLS = (24, 600)  # The minimum and maximum calls to `respond`, in search of a better policy.


def _accept_world_sources[**P, T](
    verb: Callable[Concatenate[World, P], T],
) -> Callable[Concatenate[Any, P], T]:
    @functools.wraps(verb, assigned=("__name__", "__qualname__", "__doc__"))
    def call_verb(world: Any, *arguments: Any, **settings: Any) -> T:
        return verb(load_world(world, settings.get("seed", 0)), *arguments, **settings)

    return cast("Callable[Concatenate[Any, P], T]", call_verb)


stable_point = _accept_world_sources(stable.stable_point)
advise = _accept_world_sources(advice.advise)


@functools.wraps(response.best_response, assigned=("__doc__",))
def best_response(model: Any, *arguments: Any, **settings: Any) -> response.BestResponse:
    return response.best_response(load_model(model, "the best response"), *arguments, **settings)


@unwrap_interrupts()
def retrain(
    world: Any,
    method: ScheduleLike = "pooled",
    *,
    rounds: int = 300,
    episodes: int | Literal["auto"] | None = "auto",
    samples: int | None = None,
    solver: SolverLike | None = None,
    regularization: float | None = None,
    exploration: float | None = None,
    delay: int | None = None,
    growth: float | None = None,
    horizon: int | None = None,
    overlap: float | None = None,
    exact_behavior: bool = False,
    exact_shares: bool = False,
    step_size: float | None = None,
    risk: float | None = None,
    baseline: Any = None,
    period: int = 1,
    memory: MemoryLike = None,
    find_stable: bool = True,
    seed: int = 0,
    progress: Progress = ignore_progress,
) -> Retraining:
    """Deploy a policy, let the world respond, retrain, and repeat.

    Args:
        world: A `World`, or anything that `load_world` takes.
        method: "pooled" uses all rounds so far, round t weighing t³. "rr" uses the last round. "drr" does too, but
            retrains only every `delay` rounds, and "mdrr" uses all of those rounds. Or a `Schedule` of your own, also
            as `"file.py:name"`.
        rounds: The number of deployments.
        episodes: Sampled in each round: 1,000 by default. None or 0 means that the model is known.
        samples: Instead of episodes, this many independent draws a round from the discounted occupancy.
        solver: With a visible state: "newton" (the default), "cautious" (as `update`), "ftrl" (the published recipe) or
            "rga" (repeated gradient ascent). With a hidden state, a period or a memory: "gradient" (the default),
            "pasql", or "plan" (the default if the model is known); "learn" finds the memory too. All of those ignore
            their effect on the world, where "anticipating" aims at the `optimum`.
            Or a `Learner` of your own, also as `"file.py:name"`.
        regularization: Of "newton", "ftrl" and "rga": by default proportional to the rewards; see `best_response`.
            The papers use 0.1.
        exploration: The share of the uniform policy in what is deployed. By default 0.05 for samples, except with
            "ftrl" and "gradient", and 0 for a known model.
        delay: The rounds between retrainings: 3 by default for "drr" and "mdrr", and otherwise 1.
        growth: The factor by which MDRR's share grows from round to round: 1.1 by default.
        horizon: Episodes are cut after this many steps: by default 5 / (1 − discount), or the model's horizon if that
            is shorter. With a hidden state they go on with probability `discount`.
        overlap: The next occupancy is at most this times the behaviour's: 10 by default. Not for "pooled".
        exact_behavior: Whether the behaviour's occupancy is known, and not estimated from the samples.
        exact_shares: Whether MDRR draws its `samples` in its own shares (Algorithm 2), and not equally (Algorithm 3).
        step_size: Of "rga". By default 0.5 / regularization.
        risk: Of "cautious": the loss that is tolerated, as a share of the baseline's value. 0.01 by default.
        baseline: Of "cautious": the policy to start from and to improve on. Uniform by default.
        period: The number of phases of the policy.
        memory: The agent state; see `Memory`.
        find_stable: Whether to find the limit model and the stable point afterwards, and look for a better policy.
        seed: The seed. A world given by name is also built from it.
        progress: Called with the share of the work that is done.

    Raises:
        InputError: Also for a setting that is given and cannot apply.

    Examples:
        >>> retrain("pricing", "rr", episodes=0, rounds=100).verdict.status
        'converged'
    """
    arguments = locals()
    world = load_world(world, seed)
    require_count("rounds", rounds, 1, limits.ROUNDS)
    require_count("period", period)
    episodes, samples = _resolve_sample_sizes(episodes, samples, horizon)
    config = RunConfig(
        world.model,
        Pooled(),
        create_generator(seed),
        seed=seed,
        rounds=rounds,
        episodes=episodes,
        samples=samples,
        horizon=horizon,
        exact_behavior=exact_behavior,
        period=period,
        memory=memory,
    )
    algorithms = _select_algorithms(config, method, solver, {name: arguments[name] for name in _ALGORITHM_SETTINGS})
    if exact_shares and not (samples and isinstance(algorithms.schedule, MDRR)):
        raise InputError('exact_shares needs method "mdrr" and independent samples.')
    regularized = algorithms.solver if isinstance(algorithms.solver, Newton) else None
    if exact_behavior and not (config.is_sampled and regularized and isinstance(algorithms.schedule, Published)):
        raise InputError('exact_behavior applies only to samples of a visible state under "rr", "drr" or "mdrr".')
    regularization = regularized.regularization if regularized else None
    if regularized and regularization is None:
        require_plain_mdp(config)
        regularization = compute_world_regularization(world)
    config = config._replace(schedule=algorithms.schedule, default_regularization=regularization)
    trainer = algorithms.solver.create_trainer(config)
    stable_finder = None
    if find_stable and regularized and regularization is not None:
        resolved_exploration = config.resolve_exploration(regularized.exploration, regularized.default_exploration)
        stable_finder = functools.partial(stable.stable_point, world, regularization, resolved_exploration)
    progress(0)
    run = loop.run_retraining(
        world,
        trainer,
        RoundBuffer(algorithms.schedule, config.random),
        rounds,
        exact_shares=exact_shares,
        regularization=regularization,
        find_limit=find_stable,
        find_stable=stable_finder,
        progress=progress,
    )
    if run.limit_value is not None and not isinstance(algorithms.solver, Anticipating):
        run.notes.extend(_list_optimum_hints(world, run, regularized))
    return run


def resolve_retrain_settings(world: Any, **given: Any) -> dict[str, Any]:
    """Return every setting of `retrain` that applies to a call, with its default. An object is named "own"."""
    arguments = {name: part.default for name, part in inspect.signature(retrain).parameters.items()} | given
    episodes, samples = _resolve_sample_sizes(arguments["episodes"], arguments["samples"], arguments["horizon"])
    model = load_world(world).model
    config = RunConfig(model, Pooled(), create_generator(0), episodes=episodes, samples=samples)
    config = config._replace(period=arguments["period"], memory=arguments["memory"])
    algorithms = _select_algorithms(
        config, arguments["method"], arguments["solver"], {name: arguments[name] for name in _ALGORITHM_SETTINGS}
    )
    kept = ("rounds", "samples", "exact_behavior", "exact_shares", "period", "memory", "find_stable")
    settings = {name: arguments[name] for name in kept} | {"episodes": episodes} | algorithms.settings
    settings |= {name: given[name] for name in ("method", "solver") if isinstance(given.get(name), str)}
    if "exploration" in settings:
        default = getattr(algorithms.solver, "default_exploration", 0.0)
        settings["exploration"] = config.resolve_exploration(settings["exploration"], default)
    if episodes and settings["solver"] not in HIDDEN_STATE_SOLVERS:
        settings["horizon"] = resolve_episode_length(model, arguments["horizon"])
    return {name: value for name, value in settings.items() if value is not None}


@unwrap_interrupts()
def optimum(
    world: Any,
    *,
    rounds: int | None = None,
    period: int = 1,
    memory: MemoryLike = None,
    effort: float = 1.0,
    seed: int = 0,
    progress: Progress = ignore_progress,
) -> Optimum:
    """Maximise `V(π, M∞(π))`: a policy's value in its own limit model.

    The search is local, from many starts, and treats `respond` as a black box. Its answer is never worse than the
    stable point, the uniform policy or a constant action.

    Args:
        world: A `World`, or anything that `load_world` takes. Its state may be hidden.
        rounds: Maximise instead the total value of so many rounds, while the world adapts from its start model.
        period: The number of phases of the policy.
        memory: The agent state; see `Memory`.
        effort: Scales the number of starts, and of calls to `respond`.
        seed: For the random starts. A world given by name is also built from it.
        progress: Called with the share of the work that is done.

    Examples:
        >>> best = optimum("pricing")
        >>> round(best.value, 2), round(best.stable_value, 2)
        (2.8, 2.75)
    """
    world = load_world(world, seed)
    model = world.model
    require_number("effort", effort, 0, 1e6, above=True)
    if rounds is not None:
        require_count("rounds", rounds, 1, limits.ROUNDS)
        size = len(model.table.target) + model.mdp.reward.size
        limits.require_within("numbers in the rounds' models", rounds * size, limits.ENTRIES // 20, "Use fewer rounds.")
    if model.horizon is None:
        model.require_discounted("the optimum")
    # The possible observations may change with the world, so the memory must allow all of them.
    agent_state = Memory.of(UnconstrainedEnvironment(model.spaces), memory)
    require_period(period, agent_state)
    progress(0)
    stable_policy = _find_stable_policy(world, period, agent_state, seed)
    search = functools.partial(find_optimum, world, rounds=rounds, effort=effort, seed=seed)
    baselines = {}
    if model.fully_observed and model.discount < 1:
        with contextlib.suppress(InputError, ConvergenceError):  # `respond` may support only the larger class.
            baselines["planned once"] = response.best_response(world.limit_model("uniform"), 0).policy
    if period > 1 or agent_state.table is not None:
        with contextlib.suppress(InputError, ConvergenceError):
            baselines["no period or memory"] = search(Memory.latest(model), 1, None, baselines).policy
    return search(agent_state, period, stable_policy, baselines, progress=progress)


def _find_stable_policy(world: World, period: int, memory: Memory, seed: int) -> TablePolicy | None:
    if world.model.discount == 1:
        return None
    if not (world.model.fully_observed and period == 1 and memory.table is None):
        settings: dict[str, Any] = {"period": period, "memory": memory, "seed": seed}
        return retrain(world, rounds=_PLANNING_ROUNDS, episodes=0, solver="plan", find_stable=False, **settings).policy
    try:
        return stable.stable_point(world).policy
    except ConvergenceError:
        return None


def _list_optimum_hints(world: World, run: Retraining, solver: Newton | None) -> list[str]:
    """Return a hint if a short search finds a much better policy than the stable point without exploration."""
    policy = run.policy
    value = run.limit_value
    if solver is not None:
        if run.stable is None:
            return []
        policy = TablePolicy(extract_policy(run.stable.occupancy, world.model.mdp.reward, 0.0), policy.memory)
        value = run.stable.value
    better_value = probe_better_value(world, policy, min(max(run.rounds // 4, _PROBE_CALLS[0]), _PROBE_CALLS[1]))
    return [] if better_value is None or value is None else [format_optimum_hint(world.model, value, better_value)]


def _select_algorithms(
    config: RunConfig, method: ScheduleLike, solver: SolverLike | None, given: dict[str, Any]
) -> Algorithms:
    if solver is None:
        visible = config.model.fully_observed and config.is_memoryless
        solver = "newton" if visible else "gradient" if config.is_sampled else "plan"
    return build_algorithms(
        resolve_algorithm(method),
        resolve_algorithm(solver),
        given,
        sampled=config.is_sampled,
        solvers=SOLVERS | HIDDEN_STATE_SOLVERS,
    )


def _resolve_sample_sizes(
    episodes: int | Literal["auto"] | None, samples: int | None, horizon: int | None
) -> tuple[int, int]:
    """Return the numbers of episodes and of independent samples per round. At most one is positive."""
    if episodes == "auto":
        episodes = DEFAULT_EPISODES if samples is None else 0
    require_count("episodes", 0 if episodes is None else episodes, 0, 10**12)
    if samples is not None:
        require_count("samples", samples, 1, 10**14)
        if episodes:
            raise InputError("episodes and samples are mutually exclusive.")
    if horizon is not None:
        require_count("horizon", horizon, 1, 100_000)
        if not episodes:
            raise InputError("horizon cuts sampled episodes, so it does not apply to samples or a known model.")
    return episodes or 0, samples or 0
