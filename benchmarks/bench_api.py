"""Every public function on a grid of 2,500 states, and on one of ten times as many."""

import tempfile
import warnings
from pathlib import Path

import numpy as np
from families import build_grid
from logs_written import write_log
from timing import print_growth, print_growth_header, time_best

import tiderl as td
from tiderl.api import simulate
from tiderl.core.chains import cyclic_limit
from tiderl.examples import routing
from tiderl.periodic.gap import gap_bound
from tiderl.periodic.periodic_mdp import solve_periodic
from tiderl.periodic.upper_bound import upper_bound


def call_policy(policy, calls):
    for _ in range(calls):
        policy.act("0")


def step_environment(env, calls):
    env.reset(seed=0)
    for _ in range(calls):
        env.step(0)


def list_jobs(states, directory):
    """Each job by name. A hidden model shows one of 20 observations, and a world is `routing` with as many states."""
    transitions, rewards, start = build_grid(states)
    size = len(start)
    model = td.Model.from_arrays(transitions, rewards, start, 0.95)
    hidden = td.Model.from_arrays(transitions, rewards, start, 0.95, emissions=np.arange(size) % 20)
    entries, other = transitions.tocoo(), model.replace(rewards=-rewards)
    columns = {"state": entries.row // 4, "action": entries.row % 4, "next_state": entries.col}
    policy, limit, world = td.best_response(model).policy, td.pasql_limit(hidden, 2), routing(round(states**0.5))
    yield "`Model.from_arrays`", lambda: td.Model.from_arrays(transitions, rewards, start)
    yield (
        "`Model.from_outcomes`",
        lambda: td.Model.from_outcomes(
            **columns, probability=entries.data, reward=0, states=size, actions=4, discount=0.9
        ),
    )
    yield "`Model.replace`", lambda: model.replace(transitions=transitions, rewards=rewards)
    yield "`Model.mix`", lambda: model.mix(other, 0.5)
    stored = (("Model", hidden, "pomdp npz csv", td.load), ("Policy", policy, "json csv", td.load_policy))
    for kind, item, suffixes, read in stored:
        for suffix in suffixes.split():
            path = directory / f"{kind}.{suffix}"
            yield f"`save` a {path.stem.lower()}, .{suffix}", lambda item=item, path=path: td.save(item, path)
            if path.name != "Policy.csv":  # an export
                yield f"`{read.__name__}` .{suffix}", lambda path=path, read=read: read(path)
    yield "`Policy.act`, once a state", lambda: call_policy(policy, size)
    yield "`to_gymnasium`, a step a state", lambda: step_environment(td.to_gymnasium(model), size)
    yield "`Memory.window`, 2", lambda: td.Memory.window(hidden, 2)
    yield "`Memory.from_function`", lambda: td.Memory.from_function(hidden, lambda _, action, seen: (action, seen))
    yield "`evaluate`, hidden, period 2", lambda: td.evaluate(hidden, limit.behavior)
    yield "`occupancy`", lambda: td.occupancy(model, policy)
    yield "`rollout`, 1,000 episodes, with its log", lambda: td.rollout(hidden, limit.behavior).log
    yield "`pasql`, a million steps", lambda: td.pasql(hidden, 2)
    yield "`pasql_limit`", lambda: td.pasql_limit(hidden, 2)
    yield "`gap_bound`", lambda: gap_bound(limit)
    yield "`cyclic_limit`", lambda: cyclic_limit([transitions[0::4], transitions[1::4]])
    yield "`solve_periodic`", lambda: solve_periodic([model, other])
    yield "`learn`", lambda: td.learn(hidden, 2)
    yield "`plan`, effort 0.3", lambda: td.plan(hidden, 2, effort=0.3)
    yield "`upper_bound`, limit 0.2 s", lambda: upper_bound(hidden, 0.2)
    yield "`World.limit_model`", lambda: world.limit_model("uniform")
    yield "`retrain`, 10 rounds", lambda: td.retrain(world, rounds=10, regularization=40, find_stable=False)
    yield "`stable_point`", lambda: td.stable_point(world, 40)
    small = routing(round(states**0.5 / 12.5))
    yield "`advise`, 16 and 169 states", lambda: td.advise(small, rounds=40)
    log, retrainer = write_log(directory / "log.csv", 40 * states), td.Retrainer(0.9)
    yield "`read_log`, 40 rows a state", lambda: td.read_log(log)
    read = td.read_log(log)
    yield "`Retrainer.update` on it", lambda: td.Retrainer(0.9).update(read)
    yield "`pasql` on it", lambda: td.pasql(read, 2, discount=0.9)
    retrainer.update(read)
    yield "`Retrainer.save`", lambda: retrainer.save(directory / "state.json")
    yield "`Retrainer.load`", lambda: td.Retrainer.load(directory / "state.json")
    env = td.to_gymnasium(model)
    yield "`simulate`", lambda: simulate(env, policy)


warnings.simplefilter("ignore")  # what a format cannot hold
print_growth_header("Function")
with tempfile.TemporaryDirectory() as one, tempfile.TemporaryDirectory() as two:
    for (name, small), (_, large) in zip(list_jobs(2500, Path(one)), list_jobs(25_000, Path(two)), strict=True):
        print_growth(name, time_best(small, 0.1), time_best(large, 0.1))
