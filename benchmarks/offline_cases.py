"""Problems with known answers for learning from logs, and the rivals. All in dense NumPy, apart from the library."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

SEPSIS_PATH = Path(__file__).parents[2] / "shared" / "data" / "icu-sepsis" / "dynamics.npz"


class KnownProblem(NamedTuple):
    transitions: np.ndarray  # [s, a, s']
    arrival_reward: np.ndarray  # [s']
    is_terminal: np.ndarray  # [s']: whether arriving there ends the episode
    start: np.ndarray
    discount: float
    baseline: np.ndarray

    @property
    def dense_mdp(self):
        return DenseMdp(
            self.transitions * ~self.is_terminal, self.transitions @ self.arrival_reward, self.start, self.discount
        )


class DenseMdp(NamedTuple):
    transitions: np.ndarray  # rows fall short of 1 by the probability of an ending
    rewards: np.ndarray
    start: np.ndarray
    discount: float

    def compute_values(self, policy):
        chain = np.eye(len(policy)) - self.discount * (policy[:, None] @ self.transitions)[:, 0]
        return np.linalg.solve(chain, (policy * self.rewards).sum(axis=1))

    def compute_action_values(self, policy):
        return self.rewards + self.discount * (self.transitions @ self.compute_values(policy))

    def compute_value(self, policy):
        return float(self.start @ self.compute_values(policy))

    def solve_optimal_policy(self, allowed=True):
        policy = np.full(self.rewards.shape, 1 / self.rewards.shape[1])
        for _ in range(50):
            before = policy
            policy = np.eye(policy.shape[1])[
                np.where(allowed, self.compute_action_values(policy), -np.inf).round(10).argmax(1)
            ]
            if (policy == before).all():
                break
        return policy


def generate_random_mdp(seed, states=50, actions=4):
    """As Scholl et al. (2022) build them: a hard goal, a baseline 90% of the way to it, and then a second goal."""
    random = np.random.default_rng(seed)
    transitions = np.zeros((states, actions, states))
    for row in transitions.reshape(-1, states):
        row[random.choice(states, 4, replace=False)] = random.dirichlet(np.ones(4))
    one_hot = np.eye(states)
    uniform = np.full((states, actions), 1 / actions)

    def add_goals(*goals):
        reward = one_hot[list(goals)].sum(axis=0)
        return KnownProblem(transitions, reward, reward > 0, one_hot[0], 0.95, uniform)

    reach = np.zeros((states, states))  # [state, goal]
    for _ in range(60):
        reach = (transitions @ np.where(one_hot, 1, 0.95 * reach)).max(axis=1)
    goal = 1 + np.where(reach[0] > 0.95**50, reach[0], 2)[1:].argmin()
    dense_mdp = add_goals(goal).dense_mdp
    best = dense_mdp.solve_optimal_policy()
    low = dense_mdp.compute_value(uniform)
    span = dense_mdp.compute_value(best) - low
    optimal = dense_mdp.compute_action_values(best)
    inverse_temperature = 2000.0
    while dense_mdp.compute_value(baseline := softmax(inverse_temperature * optimal, axis=1)) > low + 0.95 * span:
        inverse_temperature *= 0.9
    while dense_mdp.compute_value(baseline) > low + 0.9 * span:
        state = random.integers(states)
        baseline[state, optimal[state].argmax()] *= 0.9
        baseline[state] /= baseline[state].sum()
    second = random.choice(np.setdiff1d(np.arange(1, states), goal))
    return add_goals(goal, second)._replace(baseline=baseline)


def build_wet_chicken():
    """A boat on a 5×5 river is paid for being near the waterfall, and starts again if it goes over."""
    pushes = [(0, 0), (-1, 0), (-2, 0), (0, -1), (0, 1)]  # drift, hold, paddle back, left, right
    transitions = np.zeros((5, 5, 5, 5, 5))
    rule = np.zeros((5, 5), int)
    for x, y in np.ndindex(5, 5):
        rule[x, y] = 2 if x > 2 else 4 if y < 2 else 3 if y > 2 else x
        for action, (along, across) in enumerate(pushes):
            turbulence = 3.5 - 0.6 * y
            below = np.clip((np.arange(5) + 0.5 - (x + along + 0.6 * y - turbulence)) / (2 * turbulence), 0, 1)
            transitions[x, y, action, :, np.clip(y + across, 0, 4)] = np.diff(below, prepend=0)
            transitions[x, y, action, 0, 0] += 1 - below[-1]
    baseline = 0.9 * np.eye(5)[rule.ravel()] + 0.02
    return KnownProblem(
        transitions.reshape(25, 5, 25), np.arange(25.0) // 5, np.zeros(25, bool), np.eye(25)[0], 0.95, baseline
    )


def load_sepsis():
    """ICU-Sepsis (Choudhary, Gupta and Thomas, 2024), with the clinicians' policy. A benchmark, not medical advice."""
    arrays = np.load(SEPSIS_PATH)
    states = np.arange(716)
    baseline = arrays["expert_policy"]
    baseline[713:] = 1 / 25
    return KnownProblem(arrays["tx_mat"], 1.0 * (states == 714), states >= 713, arrays["d_0"], 1.0, baseline)


def simulate_log(problem, episodes, max_steps, random):
    """The columns episode, step, state, action, reward, next state and ending, under the baseline."""
    states = len(problem.baseline)
    joint = (problem.baseline[..., None] * problem.transitions).reshape(states, -1)
    rows, outcomes = np.nonzero(joint)
    bounds = (np.cumsum(joint, axis=1) / joint.sum(axis=1, keepdims=True))[rows, outcomes] + rows
    episode = np.arange(episodes)
    state = random.choice(states, episodes, p=problem.start / problem.start.sum())
    steps = []
    while len(episode) and len(steps) < max_steps:
        action, after = np.divmod(outcomes[np.searchsorted(bounds, state + random.random(len(state)), "right")], states)
        ends = problem.is_terminal[after]
        steps.append(
            (episode, np.full(len(state), len(steps)), state, action, problem.arrival_reward[after], after, ends)
        )
        episode = episode[~ends]
        state = after[~ends]
    return [np.concatenate(column) for column in zip(*steps, strict=True)]


class TransitionCounts(NamedTuple):
    """What the rivals get to see of a log."""

    visits: np.ndarray  # [s, a]
    transitions: np.ndarray  # [s, a, s'], without the terminations
    reward_sums: np.ndarray  # [s, a]

    @staticmethod
    def from_rows(shape, state, action, reward, next_state, terminated):
        pair, size = state * shape[1] + action, shape[0] * shape[1]
        return TransitionCounts(
            np.bincount(pair, minlength=size).reshape(shape),
            np.bincount(pair * shape[0] + next_state, ~terminated, size * shape[0]).reshape(*shape, -1),
            np.bincount(pair, reward, size).reshape(shape),
        )


def fit_count_model(counts, discount):
    """The maximum-likelihood model. A pair without data ends the episode, and pays nothing."""
    visits = np.maximum(counts.visits, 1)
    return DenseMdp(counts.transitions / visits[..., None], counts.reward_sums / visits, None, min(discount, 1 - 1e-6))


def solve_count_model(counts, discount, baseline):
    """The optimum of the counted model among the pairs that were seen, and the baseline where none was."""
    seen = counts.visits > 0
    return np.where(
        seen.any(axis=1, keepdims=True), fit_count_model(counts, discount).solve_optimal_policy(seen), baseline
    )


def run_soft_spibb(counts, discount, baseline, epsilon):
    """Lower-Approx-Soft-SPIBB: in each state, Σ_a e(s, a) · max(π − b, 0) ≤ ε, with Hoeffding's e at δ = 1."""
    model = fit_count_model(counts, discount)
    errors = np.sqrt(2 * np.log(2 * baseline.size) / np.maximum(counts.visits, 1e-200))
    states = np.arange(len(baseline))
    policy = baseline
    values = model.compute_action_values(policy)
    for _ in range(10):
        moved = baseline.copy()
        budget = np.full(len(states), float(epsilon))
        for donor in values.argsort(axis=1).T:
            gains = (values - values[states, donor][:, None]) / errors
            recipient = gains.argmax(axis=1)
            mass = np.minimum(moved[states, donor], budget / errors[states, recipient]) * (gains.max(axis=1) > 0)
            moved[states, donor] -= mass
            moved[states, recipient] += mass
            budget = np.maximum(budget - mass * errors[states, recipient], 0)
        better = ((moved - policy) * values).sum(axis=1) > 1e-9
        if not better.any():
            break
        policy = np.where(better[:, None], moved, policy)
        values = model.compute_action_values(policy)
    return policy
