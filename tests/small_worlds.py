"""Worlds small enough to solve by hand or by brute force."""

import numpy as np
from random_models import make_random_mdp

import tiderl as td


def build_crowded_world(rate=1.0, free=(0.1, 0.0), **parts):
    """One state, with reward `free − probability` for each action. At discount 0.5, RR's map has slope −1 / (2 λ)."""
    model = td.Model.from_arrays(np.ones((1, len(free), 1)), [free], **{"discount": 0.5} | parts)
    return td.World(model, td.gradual(lambda m, policy: m.replace(rewards=free - policy.probabilities[0]), rate))


def build_static_world(model):
    return td.World(model, lambda model, policy: model)


def build_congested_world(seed, unit=1.0, penalty=None, costs=False, states=3):
    """A random world in which frequent pairs earn less and lead to state 0. An extra action has reward `penalty`."""
    _, transitions, rewards, start = make_random_mdp(seed, states, 2)
    has_extra_action = penalty is not None

    def build_model(visits):
        jam_probability = 0.1 * visits[:, :2, None]
        new_transitions = (1 - jam_probability) * transitions + jam_probability * np.eye(states)[0]
        new_rewards = unit * (rewards - 0.3 * visits[:, :2])
        if has_extra_action:
            new_transitions = np.concatenate([new_transitions, new_transitions[:, :1]], axis=1)
            new_rewards = np.column_stack([new_rewards, np.full(states, penalty)])
        names = {"states": list("pqrstuvwxyz"[:states]), "actions": list("abc"[: 2 + has_extra_action])}
        return td.Model.from_arrays(
            new_transitions, -new_rewards if costs else new_rewards, start, costs=costs, **names
        )

    respond = td.gradual(lambda model, policy: build_model(td.occupancy(model, policy)), 0.6)
    return td.World(build_model(np.zeros((states, 2))), respond)


def build_roads(reward_scale):
    """The motorway has reward 1 − 0.8 u at usage u and the back road 0.3, so the equilibrium is u = 0.875."""
    rewards = reward_scale * np.array([[1.0, 0.3]])
    names = {"states": ["town"], "actions": ["motorway", "back road"]}
    model = td.Model.from_arrays(np.ones((1, 2, 1)), rewards, discount=0.9, **names)

    def compute_response(model, policy):
        return model.replace(rewards=rewards - reward_scale * policy.probabilities[0] * [0.8, 0])

    return td.World(model, td.gradual(compute_response, 0.5))
