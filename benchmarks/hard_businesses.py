"""Four businesses that respond to the policy, with short episodes, costs, ordered actions or a strong response.

| Business | Episodes | Actions | Rule in place | What responds |
|---|---|---|---|---|
| arrears | about 4 weeks | 4 | sensible, 12% random | transitions and rewards, slowly |
| fleet | years; all costs | 3 | a threshold, 6% random | rewards, at once |
| markdowns | at most 8 weeks | 7, ordered | a calendar, loosely followed | transitions and rewards |
| notifications | about 7 months | 2 | a coin | transitions, strongly |
"""

from itertools import product

import numpy as np
from scipy.special import expit, softmax

from tiderl.examples.subscriptions import BusinessDesign


def build_arrears(seed):
    """Overdue accounts. Callers are few, and debtors who hear of settlements wait for one."""
    random = np.random.default_rng(seed)
    columns = {"overdue": tuple(range(8)), "balance": ("small", "medium", "large"), "record": ("clean", "late", "bad")}
    actions = ("wait", "text", "call", "settle")
    shape, (overdue, balance, record) = build_grid(columns)
    wait, text, call, settle = np.eye(len(actions))
    owed = np.array([60.0, 200.0, 600.0])[balance]
    quirks = random.normal(0, 0.15, (len(owed), len(actions)))
    persuasion = random.uniform(0.6, 1.1)

    def compute_dynamics(adapted_shares):
        reached = 1 / (1 + 2 * adapted_shares[2])
        urge = text * 0.4 * (record == 0) + call * persuasion * reached + settle * (0.6 + 0.4 * record)
        pays = expit(
            -0.9 - 0.2 * overdue - 0.5 * record - 0.15 * balance - adapted_shares[3] * (1 - settle) + urge + quirks
        )
        stays = (1 - pays) * (overdue < 7)
        rewards = pays * owed * (1 - 0.3 * settle) - 0.3 * text - 9 * call
        return build_transitions(shape, stays, [(1, 1)], [(0, 1)], [(0, 1)]), rewards

    default_actions = np.select([overdue == 0, overdue < 3, overdue < 7], [wait, text, call], settle)
    initial_distribution = (overdue == 0) * np.array([0.5, 0.35, 0.15])[balance] * np.array([0.5, 0.3, 0.2])[record]
    return BusinessDesign(
        columns,
        actions,
        0.88 * default_actions + 0.03,
        initial_distribution.ravel(),
        compute_dynamics,
        90.0,
        discount=0.995,
        adaptation_rate=0.1,
    )


def build_fleet(seed):
    """Vehicles that wear. Every reward is a cost, and a busy workshop charges more."""
    random = np.random.default_rng(seed)
    columns = {"wear": tuple(range(7)), "duty": ("city", "highway", "quarry"), "make": ("a", "b")}
    actions = ("run", "service", "overhaul")
    shape, (wear, duty, make) = build_grid(columns)
    run, service, overhaul = np.eye(len(actions))
    wears = random.uniform(0.8, 1.25, (3, 2))[duty, make] * np.array([0.15, 0.08, 0.3])[duty]
    breakdowns = random.uniform(3, 5) * wear**2 * (1 + 0.4 * make)

    def compute_dynamics(adapted_shares):
        queue = 1 + 2 * adapted_shares[1] + 5 * adapted_shares[2]
        worse = run * wears
        better = service * 0.7
        moves = [(1, worse), (-1, better), (-wear, overhaul), (0, 1 - worse - better - overhaul)]
        costs = 100 + breakdowns * (1 - overhaul) + queue * (70 * service + 260 * overhaul)
        return build_transitions(shape, np.full(costs.shape, 0.992), moves, [(0, 1)], [(0, 1)]), -costs

    default_actions = np.where(wear >= 5, overhaul, run)
    initial_distribution = (wear == 0) * np.array([0.3, 0.15, 0.05])[duty]
    return BusinessDesign(
        columns,
        actions,
        0.94 * default_actions + 0.02,
        initial_distribution.ravel(),
        compute_dynamics,
        60.0,
        discount=0.97,
        adaptation_rate=0.8,
    )


def build_markdowns(seed):
    """Goods with eight weeks on the shelf. Shoppers judge a price against the markdown that they are used to."""
    random = np.random.default_rng(seed)
    columns = {"age": tuple(range(8)), "line": ("coats", "shoes", "shirts", "bags", "toys"), "views": ("few", "many")}
    cuts = np.linspace(0, 0.6, 7)
    actions = tuple(f"{cut:.0%} off" for cut in cuts)
    shape, (age, line, views) = build_grid(columns)
    price = np.array([120.0, 70.0, 25.0, 90.0, 20.0])[line]
    appeal = random.normal(-2.2, 0.4, 5)[line]
    elasticity = random.uniform(2, 7, 5)[line]

    def compute_dynamics(adapted_shares):
        sells = expit(appeal + 1.1 * views - 0.08 * age + elasticity * (cuts - 0.5 * adapted_shares @ cuts))
        noticed = (views == 0) * (0.05 + 0.3 * cuts)
        forgotten = (views == 1) * 0.15
        moves = [(1, noticed), (-1, forgotten), (0, 1 - noticed - forgotten)]
        rewards = sells * price * (1 - cuts) + (1 - sells) * ((age == 7) * 0.1 * price - 0.4)
        return build_transitions(shape, (1 - sells) * (age < 7), [(1, 1)], [(0, 1)], moves), rewards

    rule = softmax(-np.abs(cuts - 0.07 * age) / 0.08, axis=1)
    initial_distribution = (age == 0) * np.array([0.14, 0.06])[views]
    return BusinessDesign(
        columns,
        actions,
        rule,
        initial_distribution.ravel(),
        compute_dynamics,
        20.0,
        discount=0.999,
        adaptation_rate=0.25,
    )


def build_notifications(seed):
    """A push earns a visit now and costs patience later. The more are sent, the more of them the phone hides."""
    random = np.random.default_rng(seed)
    columns = {
        "activity": tuple(range(5)),
        "annoyance": tuple(range(4)),
        "phone": ("ios", "android"),
        "region": tuple("abcdef"),  # which matters little
    }
    shape, (activity, annoyance, phone, region) = build_grid(columns)
    push = np.array([0.0, 1.0])
    worth = random.lognormal(0, 0.1, 6)[region]
    temper = random.uniform(0.4, 0.7, 2)[phone]

    def compute_dynamics(adapted_shares):
        seen = push * (1 - 0.7 * adapted_shares[1]) * (1 - 0.25 * annoyance)
        rises = 0.08 + 0.3 * seen * (activity < 3)
        vexed = push * temper * 0.5
        calmed = (1 - push) * 0.25
        leaves = expit(-3.6 - 0.3 * activity + 0.35 * annoyance + 0.3 * push * annoyance)
        activities = [(1, rises), (-1, 0.15), (0, 0.85 - rises)]
        annoyances = [(1, vexed), (-1, calmed), (0, 1 - vexed - calmed)]
        transitions = build_transitions(shape, 1 - leaves, activities, annoyances, [(0, 1)], [(0, 1)])
        return transitions, 0.01 * worth * (0.5 + activity + 0.4 * push)

    initial_distribution = (annoyance == 0) * np.array([0.3, 0.3, 0.2, 0.1, 0.1])[activity] / 2 * (6 - region) / 21
    rule = np.full((len(worth), 2), 0.5)
    return BusinessDesign(
        columns,
        ("quiet", "push"),
        rule,
        initial_distribution.ravel(),
        compute_dynamics,
        0.04,
        discount=0.95,
        adaptation_rate=0.3,
    )


def build_grid(columns):
    """The shape of the states, and each column's index in each state, as [column, state, 1]."""
    shape = tuple(map(len, columns.values()))
    return shape, np.indices(shape).reshape(len(shape), -1, 1)


def build_transitions(shape, stays, *moves):
    """Transitions [s, a, s'] in which each column moves on its own, by a list of (step, probability)."""
    transitions = np.zeros((*stays.shape, len(stays)))
    state, action = np.indices(stays.shape)
    for combination in product(*moves):
        probability = stays
        after = []
        for index, (step, step_probability) in zip(np.unravel_index(state, shape), combination, strict=True):
            probability = probability * step_probability
            after.append(index + np.asarray(step, int))
        transitions[state, action, np.ravel_multi_index(after, shape, mode="clip")] += probability
    return transitions


HARD = {
    design.__name__.removeprefix("build_"): design
    for design in (build_arrears, build_fleet, build_markdowns, build_notifications)
}
