"""Small random models, and dense computations that share no code with the library."""

import numpy as np

import tiderl as td


def make_random_transitions(rng, states, actions, successors=3):
    transitions = np.zeros((states, actions, states))
    for row in transitions.reshape(-1, states):
        targets = rng.choice(states, min(successors, states), replace=False)
        row[targets] = rng.dirichlet(np.ones(len(targets)))
    return transitions


def make_random_mdp(seed, states=8, actions=3, discount=0.9, ends=False):
    """The model, its transitions without those that end, its rewards and its start distribution."""
    rng = np.random.default_rng(seed)
    transitions, rewards = make_random_transitions(rng, states, actions), rng.normal(size=(states, actions))
    terminal = (np.arange(states) == states - 1) & ends
    start = rng.dirichlet(np.ones(states)) * ~terminal
    start /= start.sum()
    model = td.Model.from_arrays(transitions, rewards * ~terminal[:, None], start, discount, terminal=terminal)
    return model, transitions * ~terminal * ~terminal[:, None, None], rewards * ~terminal[:, None], start


def make_random_pomdp(seed, states=4, actions=2, observations=2, ends=False, discount=0.8):
    rng = np.random.default_rng(seed)
    terminal = (np.arange(states) == states - 1) & ends
    return td.Model.from_arrays(
        make_random_transitions(rng, states, actions),
        rng.normal(size=(states, actions)) * ~terminal[:, None],
        ~terminal / (~terminal).sum(),
        discount,
        emissions=rng.dirichlet(np.full(observations, 0.5), (actions, states)),
        terminal=terminal,
    )


def solve_dense_mdp(transitions, rewards, discount):
    policy, states = rewards.argmax(axis=1), np.arange(len(rewards))
    while True:
        values = np.linalg.solve(np.eye(len(states)) - discount * transitions[states, policy], rewards[states, policy])
        q = rewards + discount * transitions @ values
        if (q.max(axis=1) <= values + 1e-10).all():
            return values
        policy = q.argmax(axis=1)


def permute_model(model, seed):
    """The same model, with its states, actions and observations listed in another order."""
    rng = np.random.default_rng(seed)
    state, action, observation = (rng.permutation(len(n)) for n in (model.states, model.actions, model.observations))
    outcomes = model.table
    source, source_action = np.divmod(outcomes.rows, len(action))
    observation_arguments = {
        "observation": observation[outcomes.observation],
        "observations": np.array(model.observations)[np.argsort(observation)],
        "first_observation": None
        if model.first_observation is None
        else observation[model.first_observation][np.argsort(state)],
    }
    return td.Model.from_outcomes(
        state=state[source],
        action=action[source_action],
        next_state=state[outcomes.target],
        probability=outcomes.weight,
        reward=model.signed(outcomes.reward),
        ends=outcomes.ends,
        states=np.array(model.states)[np.argsort(state)],
        actions=np.array(model.actions)[np.argsort(action)],
        start=model.start[np.argsort(state)],
        discount=model.discount,
        costs=model.costs,
        horizon=model.horizon,
        **({} if model.fully_observed else observation_arguments),
    )


def build_dense_pomdp(model):
    """`joint[a, y, s, s']`, without the outcomes that end an episode."""
    outcomes = model.table
    state, action = np.divmod(outcomes.rows, len(model.actions))
    joint = np.zeros((len(model.actions), len(model.observations), len(model.states), len(model.states)))
    np.add.at(joint, (action, outcomes.observation, state, outcomes.target), outcomes.weight * ~outcomes.ends)
    return joint
