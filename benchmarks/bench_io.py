"""Reading public models, and the cost of learning on a live environment."""

import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import gymnasium
import numpy as np
from timing import (
    SHARED_MODELS,
    print_comparison,
    print_comparison_header,
    print_time,
    print_time_header,
    time_best,
    time_once,
    time_process,
)

import tiderl as td
from tiderl._base.intervals import MeanEstimate

LIVE_STEPS = 100_000


def time_in_subprocess(statement, path):
    return time_process("-c", f"import tiderl as td; path = {str(path)!r}; {statement}")


def time_public_models():
    files = [path for path in SHARED_MODELS.iterdir() if path.suffix.lower() in (".pomdp", ".mdp")]
    files = [path for path in files if path.name != "lamb_paint.POMDP"]  # it is invalid
    td.load(files[0], discount=0.95)
    seconds, name = max((time_once(lambda p=path: td.load(p, discount=0.95)), path.name) for path in files)
    print_time(f"The slowest of {len(files)} Cassandra files ({name})", seconds, 1)
    print_time(
        "RockSample 11×11", time_in_subprocess("td.load(path)", SHARED_MODELS / "sarsop_RockSample_11_11.pomdpx"), 3
    )


def time_live_steps(name):
    """The wrapper keeps the table from being used."""
    env = gymnasium.Wrapper(gymnasium.make(name))
    actions = np.random.default_rng(0).integers(env.action_space.n, size=LIVE_STEPS).tolist()

    def step_environment():
        env.reset(seed=0)
        for action in actions:
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()

    subject = td.load(env)
    with patch.object(type(subject), "estimate_value", return_value=MeanEstimate(0.0, 0.0, 0.0)):  # It steps too.
        learning_time = time_best(lambda: td.pasql(subject, steps=LIVE_STEPS), 2)
    print_comparison(
        name,
        learning_time.divide_by(LIVE_STEPS),
        {"its step alone": time_best(step_environment, 2) / LIVE_STEPS},
        1 / 1.3,
    )


print_time_header("Reading")
if SHARED_MODELS.is_dir():
    time_public_models()
with tempfile.TemporaryDirectory() as directory:
    huge = Path(directory, "huge.pomdp")
    huge.write_text("discount: 0.9\nstates: 5000000\nactions: 10\nobservations: 5000000\nT: * identity\n")
    script = f"import tiderl as td\ntry: td.load({str(huge)!r})\nexcept td.InputError: pass\nelse: raise SystemExit(1)"
    print_time("Refuse five lines that declare 5 million states, from start to exit", time_process("-c", script), 1)

if "quick" in sys.argv:
    sys.exit()
print_comparison_header("PASQL, a live step")
for name in ("Blackjack-v1", "FrozenLake-v1", "Taxi-v4"):
    time_live_steps(name)
