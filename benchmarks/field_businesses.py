"""Three businesses that respond to the policy.

| Business | Episodes | Actions | Rule in place | What responds |
|---|---|---|---|---|
| kiosks | about 2 years | 4, ordered | a reorder point, 10% random | transitions and rewards, quickly |
| leads | about 7 weeks; rare wins | 4 | the habits of sellers, varied | transitions and rewards |
| ponds | one crop, about 15 weeks | 4 | a manual, 10% random; no early harvests | transitions and rewards, slowly |
"""

import numpy as np
from hard_businesses import build_grid, build_transitions
from scipy.special import expit, softmax
from scipy.stats import poisson

from tiderl.examples.subscriptions import BusinessDesign


def build_kiosks(seed):
    """Kiosks to restock by the crate. Empty shelves drive trade away, and busy vans cost more and miss stops."""
    random = np.random.default_rng(seed)
    columns = {"stock": tuple(range(8)), "trade": ("slow", "fair", "brisk"), "site": ("office", "station", "village")}
    crates = np.array([0, 2, 4, 6])
    shape, (stock, trade, site) = build_grid(columns)
    demand = np.array([0.7, 1.4, 2.4])[trade] * random.uniform(0.8, 1.25, 3)[site]
    trip = (np.array([14.0, 10.0, 30.0]) * random.uniform(0.8, 1.2, 3))[site]
    sold = sum(poisson.sf(crate, demand) * (crate < stock) for crate in range(7))
    demands = [*(poisson.pmf(demand_count, demand) for demand_count in range(7)), poisson.sf(6, demand)]
    short = poisson.sf(stock, demand)
    trades = [(-1, 0.04 + 0.25 * short), (1, 0.06 * (1 - short)), (0, 0.9 - 0.19 * short)]

    def compute_dynamics(adapted_shares):
        busy = 1 - adapted_shares[0]
        arrives = 1 - 0.3 * busy  # at the end of the week; what does not fit goes back
        stocks = [
            (delivered - np.minimum(demand_count, stock), probability * likelihood)
            for demand_count, likelihood in enumerate(demands)
            for delivered, probability in [(crates, arrives), (0, 1 - arrives)]
        ]
        rewards = 30 * sold - 2 * stock - crates - (crates > 0) * trip * (0.7 + busy)
        return build_transitions(shape, np.full(rewards.shape, 0.99), stocks, trades, [(0, 1)]), rewards

    default_actions = np.eye(4)[np.where(stock <= 2, 2, 0).ravel()]
    initial_distribution = (stock == 4) * np.array([0.4, 0.4, 0.2])[trade] * np.array([0.5, 0.2, 0.3])[site]
    actions = ("skip", "two", "four", "six")
    return BusinessDesign(
        columns,
        actions,
        0.9 * default_actions + 0.025,
        initial_distribution.ravel(),
        compute_dynamics,
        28.0,
        discount=0.98,
        adaptation_rate=0.6,
    )


def build_leads(seed):
    """A sales pipeline that pays only on signing. Demos share a few engineers, and early quotes scare buyers off."""
    random = np.random.default_rng(seed)
    columns = {
        "stage": ("new", "qualified", "trial", "contract"),
        "interest": ("cold", "warm", "hot"),
        "size": ("small", "medium", "large"),
        "source": ("inbound", "outbound"),
    }
    actions = ("wait", "call", "demo", "quote")
    shape, (stage, interest, size, source) = build_grid(columns)
    wait, call, demo, quote = np.eye(len(actions))
    deal = (np.array([900.0, 2500.0, 7000.0]) * random.lognormal(0, 0.15, 3))[size]
    fit = np.array([[0, 0.9, 0.5, 0], [0, 0.5, 1.3, 0.2], [0, 0.5, 0.8, 0.9], [0, 0.6, 0.1, 1.1]])
    fit = (fit + random.normal(0, 0.2, fit.shape))[stage.ravel()]

    def compute_dynamics(adapted_shares):
        polish = 1 / (1 + 1.5 * adapted_shares[2] * demo)
        advances = expit(-2.3 + 0.6 * interest - 0.3 * size - 0.3 * source + fit * polish)
        signs = advances * (stage == 3)
        lost = expit(-1.8 - 0.5 * interest + 0.2 * source + 0.7 * quote * (stage < 2))
        warms = 0.04 + 0.15 * call * (1 - 0.6 * adapted_shares[1]) + 0.25 * demo * polish
        cools = 0.1 + 0.12 * wait
        stages = [(1, advances - signs), (0, 1 - advances + signs)]
        interests = [(1, warms), (-1, cools), (0, 1 - warms - cools)]
        transitions = build_transitions(shape, (1 - signs) * (1 - lost), stages, interests, [(0, 1)], [(0, 1)])
        return transitions, signs * deal * (1 - 0.08 * quote) - 12 * call - 60 * demo - 25 * quote

    default_actions = np.select([stage == 0, stage == 1, stage == 2], [call, demo, call], quote)
    rule = softmax(2.2 * default_actions + 1.5 * wait * (interest == 0) - 1.5 * quote * (stage < 2), axis=1)
    initial_distribution = (stage == 0) * np.array([[0.1, 0.2, 0.1], [0.4, 0.15, 0.05]])[source, interest]
    initial_distribution = initial_distribution * np.array([0.6, 0.3, 0.1])[size]
    return BusinessDesign(
        columns,
        actions,
        rule,
        initial_distribution.ravel(),
        compute_dynamics,
        250.0,
        discount=0.99,
        adaptation_rate=0.35,
    )


def build_ponds(seed):
    """Shrimp ponds, paid at harvest. Rich feed fouls the shared inlet, and common treatment breeds resistance."""
    random = np.random.default_rng(seed)
    columns = {"weight": tuple(range(8)), "water": ("clear", "cloudy", "foul"), "bed": ("earth", "lined", "aerated")}
    actions = ("feed", "fatten", "treat", "harvest")
    shape, (weight, water, bed) = build_grid(columns)
    feed, fatten, treat, harvest = np.eye(len(actions))
    crop = random.uniform(0.9, 1.1) * np.array([0, 100, 350, 800, 1400, 2000, 2500, 2800])[weight]
    vigour = random.uniform(0.85, 1.15, 3)[bed]
    disease = random.uniform(0.7, 1.4) * np.array([0.004, 0.018, 0.07])[water] * (1 + 0.1 * weight)

    def compute_dynamics(adapted_shares):
        grows = vigour * (0.42 * feed + 0.62 * fatten + 0.25 * treat) * (1 - 0.22 * water)
        fouls = (0.06 + 0.015 * weight + 0.14 * fatten + 0.2 * adapted_shares[1]) * (1 - 0.25 * bed) * (1 - treat)
        clears = 0.05 + 0.7 * treat * (1 - adapted_shares[2])
        waters = [(1, fouls), (-1, clears), (0, 1 - fouls - clears)]
        stays = (1 - harvest) * (1 - disease * (1 - 0.4 * treat))
        costs = (20 + 7 * weight) * (feed + 1.7 * fatten + 0.6 * treat) + 70 * treat + 120 * harvest
        transitions = build_transitions(shape, stays, [(1, grows), (0, 1 - grows)], waters, [(0, 1)])
        return transitions, harvest * crop * (1 - 0.06 * water) - costs

    default_actions = np.select([weight >= 6, water == 2], [harvest, treat], feed)
    allowed = 1 - harvest * (weight < 3)
    rule = 0.9 * default_actions + 0.1 * allowed / allowed.sum(axis=1, keepdims=True)
    initial_distribution = (weight == 0) * np.array([0.8, 0.2, 0])[water] * np.array([0.5, 0.3, 0.2])[bed]
    return BusinessDesign(
        columns,
        actions,
        rule,
        initial_distribution.ravel(),
        compute_dynamics,
        80.0,
        discount=0.99,
        adaptation_rate=0.08,
    )


FIELD = {design.__name__.removeprefix("build_"): design for design in (build_kiosks, build_leads, build_ponds)}
