"""Simulated businesses that respond to the policy."""

import numpy as np
from offline_cases import DenseMdp
from scipy.special import expit

from tiderl.examples.subscriptions import SUBSCRIPTIONS, BusinessDesign


def add_noisy_greedy_baseline(design, noise_ratio, exploration, random):
    """Set a baseline that is greedy in action values with noise of `noise_ratio` times their spread."""
    actions = len(design.actions)
    dense_mdp = DenseMdp(
        *design.compute_dynamics(np.full(actions, 1 / actions)), design.initial_distribution, design.discount
    )
    values = dense_mdp.compute_action_values(dense_mdp.solve_optimal_policy())
    values += noise_ratio * values.std(axis=1, keepdims=True) * random.normal(size=values.shape)
    return design._replace(baseline=(1 - exploration) * np.eye(actions)[values.argmax(axis=1)] + exploration / actions)


def build_random_walk(sizes, move_probability):
    """Transitions [s, s'] in which each column moves to a neighboring value with `move_probability`."""
    moves = np.ones((1, 1))
    for size in sizes:
        step = move_probability / 2 * (np.eye(size, k=1) + np.eye(size, k=-1))
        moves = np.kron(moves, step + np.diag(1 - step.sum(axis=1)))
    return moves


def build_lending(seed):
    """Credit limits: a higher one earns interest, and makes a rare and costly default more likely."""
    random = np.random.default_rng(seed)
    grade, income = np.indices((8, 6)).reshape(2, -1, 1)
    limit = np.array([1.0, 1.5, 2.2, 3.0])
    moves = build_random_walk((8, 6), 0.15)
    slope = random.uniform(0.2, 0.5)

    def compute_dynamics(adapted_shares):
        strain = slope * limit * (1.2 - 0.15 * income) + 0.1 * (adapted_shares @ limit)
        defaults = expit(-4.2 - 0.35 * grade + strain)
        # The last states are those of customers in arrears, who are written off a week later.
        transitions = np.zeros((96, 4, 96))
        transitions[:48, :, :48] = (0.98 - defaults)[..., None] * moves[:, None]
        transitions[np.arange(48), :, 48 + np.arange(48)] = defaults
        return transitions, np.vstack([2 * limit**0.5 - 6 * defaults * limit, np.full((48, 4), -25.0)])

    columns = {"arrears": (0, 1), "grade": tuple(range(8)), "income": tuple(range(6))}
    default_actions = np.append(np.minimum(grade // 2, 3), np.zeros(48, int))
    nearby = np.exp(-2.0 * np.abs(default_actions[:, None] - np.arange(4)))
    rule = nearby / nearby.sum(axis=1, keepdims=True)
    return BusinessDesign(
        columns,
        ("low", "usual", "high", "top"),
        rule,
        np.append(np.full(48, 1 / 48), np.zeros(48)),
        compute_dynamics,
        1.0,
        0.98,
    )


def build_catalogue(seed):
    """Segments of very different sizes that share nothing, and a rule that knows nothing. An offer wears out."""
    random = np.random.default_rng(seed)
    sizes = 1 / np.arange(1, 61)
    sizes /= sizes.sum()
    rewards = random.uniform(3, 8, (60, 1)) * np.exp(random.normal(0, 0.12, (60, 6)))
    transitions = expit(random.normal(2.5, 0.08, (60, 6, 1))) * (0.6 * np.eye(60)[:, None] + 0.4 * sizes)
    rule = 0.7 * np.eye(6)[random.integers(6, size=60)] + 0.05
    return BusinessDesign(
        {"segment": tuple(range(60))},
        tuple("abcdef"),
        rule,
        sizes,
        lambda adapted_shares: (transitions, rewards * (1 - 0.15 * adapted_shares)),
        4.0,
        0.97,
    )


def build_well_run(seed):
    """A rule that is already the best, with 4% trials, where actions steer customers between tiers."""
    random = np.random.default_rng(seed)
    tier, region = np.indices((7, 7)).reshape(2, -1, 1)
    effort = np.arange(4.0)
    pull = random.uniform(0.02, 0.05) * effort * (1 + 0.1 * region)
    state, action = np.indices((49, 4))

    def compute_dynamics(adapted_shares):
        up = 0.08 + pull / (1 + 0.3 * adapted_shares @ effort)
        transitions = np.zeros((49, 4, 49))
        for step, probability in ((1, up), (-1, 0.12), (0, 0.88 - up)):
            np.add.at(
                transitions,
                (state, action, 7 * np.clip(tier + step, 0, 6) + region),
                probability * (0.93 + 0.008 * tier),
            )
        return transitions, 4 + tier - 0.35 * effort**2

    columns = {"tier": tuple(range(7)), "region": tuple(range(7))}
    design = BusinessDesign(columns, tuple("abcd"), None, (tier < 3).ravel() / 21, compute_dynamics, 5.0, 0.98)
    return add_noisy_greedy_baseline(design, 0, 0.04, random)


def build_assorted(seed, responses=(0.01, 0.15)):
    """Each seed draws another kind of business: its size, churn, noise, effects, rule and strength of response."""
    random = np.random.default_rng([seed, 1])
    sizes = tuple(random.integers(2, 7, random.integers(2, 4)))
    actions = random.integers(2, 6)
    codes = np.indices(sizes).reshape(len(sizes), -1)
    states = codes.shape[1]

    def sample_log_uniform(low, high):
        return np.exp(random.uniform(np.log(low), np.log(high)))

    def sample_effects(width):
        """Of spread about 1. Some are sums over the columns, and some are each state's own."""
        summed = sum(random.normal(size=(size, width))[code] for size, code in zip(sizes, codes, strict=True))
        weights = np.sqrt(random.dirichlet(np.ones(3)))
        parts = (random.normal(size=width), summed / len(sizes) ** 0.5, random.normal(size=(states, width)))
        return sum(weight * part for weight, part in zip(weights, parts, strict=True))

    price = 10 * np.exp(0.3 * sample_effects(1))
    margin = sample_log_uniform(0.01, 0.2) * sample_effects(actions)
    # What costs money today tends to keep customers, though not always by enough.
    odds = random.uniform(-4.5, -2) + 0.4 * sample_effects(1) + random.uniform(0, 2) * margin
    odds = odds + sample_log_uniform(0.01, 0.2) * sample_effects(actions)
    moves = build_random_walk(sizes, sample_log_uniform(0.03, 0.4))
    initial_distribution = random.dirichlet(np.full(states, 2.0))
    strength = sample_log_uniform(*responses)
    fatigue, annoyance = strength * random.uniform(0, 1, (2, actions))

    def compute_dynamics(adapted_shares):
        leaves = expit(odds + annoyance * adapted_shares + annoyance @ adapted_shares**2)
        return (1 - leaves)[..., None] * moves[:, None], price * (1 + margin - fatigue * adapted_shares)

    columns = {f"column {index}": tuple(range(size)) for index, size in enumerate(sizes)}
    design = BusinessDesign(
        columns,
        tuple("abcde"[:actions]),
        None,
        initial_distribution,
        compute_dynamics,
        sample_log_uniform(1, 15),
        random.uniform(0.9, 0.99),
    )
    return add_noisy_greedy_baseline(design, sample_log_uniform(0.3, 10), sample_log_uniform(0.08, 0.5), random)


BASIC = {
    "subscriptions": lambda seed: SUBSCRIPTIONS,
    "catalogue": build_catalogue,
    "lending": build_lending,
    "well run": build_well_run,
    "assorted": build_assorted,
    "crowded": lambda seed: build_assorted(seed, (0.3, 1.5)),
}
