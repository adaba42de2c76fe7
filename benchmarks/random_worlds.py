"""Small random worlds that respond in their rewards, their transitions or both, and a reference optimiser."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, softmax

import tiderl as td

KINDS = ("crowding", "policy", "shares", "herding", "occupancy", "none", "threshold", "states", "neighbours")
RESPONSIVE = tuple(kind for kind in KINDS if kind != "none")


def build_random_world(kind, seed, states=5, actions=3, rate=0.5):
    """The kind says what the world responds to."""
    random = np.random.default_rng([seed, KINDS.index(kind)])
    shape = (states, actions)
    logits = 1.5 * random.normal(size=(*shape, states))
    rewards = random.random(shape)
    crowding = random.uniform(0.2, 1.5, shape)
    mixing = random.normal(size=(*shape, *shape)) / states**0.5
    transition_coupling = random.normal(size=(*shape, states, actions))
    reward_coupling = random.normal(size=(*shape, actions))

    def compute_response(model, policy):
        probabilities = policy.probabilities[0]
        new_logits = logits
        new_rewards = rewards
        if kind == "crowding":  # an action pays less where it is taken more
            new_rewards = rewards - crowding * probabilities
        elif kind == "policy":  # every reward and transition depends on the whole policy
            new_rewards = rewards + 0.5 * np.tensordot(mixing, probabilities, 2)
            new_logits = logits + 2 * transition_coupling @ probabilities.mean(axis=0)
        elif kind == "neighbours":  # a state's rule changes the next state's rewards and transitions, not in proportion
            previous = np.roll(probabilities, 1, axis=0)
            new_rewards = rewards + 0.5 * np.tanh(2 * np.einsum("sab,sb->sa", reward_coupling, previous))
            new_logits = logits + 1.5 * np.einsum("satb,sb->sat", transition_coupling, previous**2)
        elif kind != "none":
            visits = td.occupancy(model, policy)
            visits /= visits.sum()
            action_visits = visits.sum(axis=0)
            if kind == "shares":  # both depend on how often each action is taken
                new_rewards = rewards + 0.5 * reward_coupling @ action_visits
                new_logits = logits + 2 * transition_coupling @ action_visits
            elif kind == "herding":  # a popular action pays more, which makes local optima
                new_rewards = rewards + crowding * action_visits**2
            elif kind == "threshold":  # an action jams rather suddenly, once it has about half of the steps
                congestion = expit(12 * (action_visits - 0.5))
                new_rewards = rewards - 0.6 * crowding * congestion
                new_logits = logits + transition_coupling @ congestion
            elif kind == "states":  # a busy state pays less whatever is done there, and is harder to reach
                state_visits = visits.sum(axis=1)
                new_rewards = rewards - 3 * crowding[:, :1] * state_visits[:, None] ** 2
                new_logits = logits - 3 * state_visits
            else:  # a pair pays less, and leads elsewhere, the more it is visited
                new_rewards = rewards - 2 * crowding * visits
                new_logits = logits + 3 * transition_coupling[..., 0] * visits[..., None]
        return td.Model.from_arrays(softmax(new_logits, axis=-1), new_rewards)

    return td.World(td.Model.from_arrays(softmax(logits, axis=-1), rewards), td.gradual(compute_response, rate))


def maximize_with_scipy(world, starts=20, seed=0):
    """SciPy's L-BFGS on finite differences, over logits, from random starts.

    It gets the world without its delay and the last limit as a guess, which makes its calls several times faster.
    """
    random = np.random.default_rng(seed)
    instant = world.instant
    shape = world.model.rewards.shape
    model = world.model

    def compute_loss(logits):
        nonlocal model
        policy = td.Policy.from_array(model, softmax(logits.reshape(shape), axis=1))
        model = instant.limit_model(policy, model)
        return -td.evaluate(model, policy)

    options = {"eps": 1e-6, "ftol": 1e-7}
    guesses = 2 * random.normal(size=(starts, world.model.rewards.size))
    return max(-minimize(compute_loss, guess, method="L-BFGS-B", options=options).fun for guess in guesses)
