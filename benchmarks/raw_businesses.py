"""Simulated businesses with raw, wide tables. The learner's constants were chosen on TUNING only."""

import numpy as np
import polars as pl
from scipy.special import expit, softmax

from tiderl.examples.retention import CustomerDynamics, RawTableBusiness, Retention


def draw_generic_columns(random, count):
    """Draw 16 static columns of mixed types, of which x0 to x3 are correlated."""
    common = random.normal(size=count)
    columns = {f"x{index}": 0.5 * common + 0.87 * random.normal(size=count) for index in range(4)}
    columns |= {f"x{index}": random.normal(size=count) for index in range(4, 9)}
    columns |= {
        "amount": random.lognormal(0, 0.5, count),
        "fraction": random.random(count),
        "visits": random.poisson(3, count),
        "flag": random.random(count) < 0.4,
    }
    for name, level_count in {"tier": 3, "region": 12, "shop": 1500}.items():
        columns[name] = "c" + pl.Series(random.integers(0, level_count, count)).cast(pl.String)
    return columns


def parse_levels(labels):
    return np.strings.slice(labels.astype("T"), 1, None).astype(int)


def mix_with_uniform(actions, action_count, exploration):
    return (1 - exploration) * np.eye(action_count)[actions[:, 0]] + exploration / action_count


class GenericBusiness(RawTableBusiness):
    """The shared columns and baseline: 16 static columns, `activity` and `fatigue`."""

    actions = ("none", "a", "b", "c")
    level_counts = frozendict(activity=10, fatigue=3)
    reward_std = 3.0

    def draw_customers(self, random, count):
        dynamic = {"activity": random.integers(0, 10, count), "fatigue": np.zeros(count, int)}
        return pl.DataFrame(draw_generic_columns(random, count) | dynamic)

    def compute_baseline(self, columns):
        rule = np.select([columns["activity"] < 3, columns["x0"] > 0.8], [1, 2], 0)
        return mix_with_uniform(rule, len(self.actions), 0.5)

    def build_moves(self, columns, activity_effect, contact):
        activity, fatigue = columns["activity"], columns["fatigue"]
        return {
            "activity": [(0.25 + activity_effect, activity + 1), (0.3, activity - 1)],
            "fatigue": [(0.6 * contact, fatigue + 1), (0.5 * (1 - contact), fatigue - 1)],
        }


class Thresholds(GenericBusiness):
    """Each action works only inside a box of one or two columns."""

    def compute_dynamics(self, columns):
        _, a, b, c = np.eye(4)
        logit = -2.6 + 0.8 * (columns["activity"] < 3) + 0.5 * (columns["x1"] > 1) + 0.25 * columns["fatigue"]
        logit = logit - 1.3 * a * ((columns["x4"] > 0.3) & (columns["visits"] >= 2))
        logit = logit + b * np.where((columns["fraction"] > 0.2) & (columns["fraction"] < 0.55), -1.0, 0.3)
        rewards = 10 * columns["amount"] - 1.5 * a - b - c + 3.5 * c * (columns["tier"] == "c1") * (columns["x2"] < 0)
        moves = self.build_moves(columns, 0.3 * c * (columns["x5"] > 0.5), a)
        return CustomerDynamics(rewards, expit(logit), moves)


class Interactions(GenericBusiness):
    """No column alone says anything about an action's effect."""

    def compute_dynamics(self, columns):
        _, a, b, c = np.eye(4)
        logit = -2.0 - 0.12 * columns["activity"] + 0.3 * columns["x0"] + 0.1 * columns["fatigue"]
        logit = logit - 0.7 * a * np.sign(columns["x4"] * columns["x5"])
        logit = logit - 0.8 * b * np.tanh(columns["x6"]) * (columns["flag"] - 0.4) * 2
        rewards = 10 * columns["amount"] - 0.8 * (a + b + c) + 1.2 * c * columns["x7"] * columns["x8"]
        return CustomerDynamics(rewards, expit(logit), self.build_moves(columns, 0, a + b))


class NoEffect(GenericBusiness):
    """The actions change nothing."""

    def compute_dynamics(self, columns):
        logit = -2.0 - 0.15 * columns["activity"] + 0.4 * np.abs(columns["x0"])
        rewards = 10 * columns["amount"] + 0.4 * columns["activity"] + columns["x1"]
        return CustomerDynamics(rewards, expit(logit), self.build_moves(columns, 0, np.zeros(4)))


class Lending(GenericBusiness):
    """Smooth effects, a large loss when an account defaults, and a softmax baseline."""

    actions = ("hold", "raise", "remind")
    discount = 0.97
    reward_std = 6.0

    def compute_baseline(self, columns):
        return softmax(np.hstack([0.8 + 0 * columns["x0"], 0.6 * columns["x0"], -0.5 * columns["x1"]]), axis=1)

    def compute_dynamics(self, columns):
        _, increase, remind = np.eye(3)
        risk = -0.5 * columns["x0"] + 0.35 * columns["x4"] ** 2 - 0.1 * columns["visits"]
        logit = -3.6 + risk + 0.1 * columns["activity"] + 0.2 * increase
        logit = logit - remind * (0.9 * np.sin(np.pi * columns["fraction"]) - 0.3 * columns["fatigue"])
        rewards = columns["amount"] * (4 + 1.2 * columns["activity"]) - 1.5 * remind
        moves = self.build_moves(columns, 0.45 * increase * expit(2 * columns["x5"]), remind)
        return CustomerDynamics(rewards, expit(logit), moves, -60 * columns["amount"])


class Machines(GenericBusiness):
    """No episode ends. Actions pay only through the next state, and costs rise past thresholds of wear."""

    actions = ("run", "service", "overhaul")
    level_counts = frozendict(wear=15)
    discount = 0.93
    reward_std = 5.0

    def draw_customers(self, random, count):
        return pl.DataFrame(draw_generic_columns(random, count) | {"wear": random.integers(0, 15, count)})

    def compute_baseline(self, columns):
        return mix_with_uniform(np.select([columns["wear"] > 11, columns["wear"] > 7], [2, 1], 0), 3, 0.3)

    def compute_dynamics(self, columns):
        run, service, overhaul = np.eye(3)
        wear = columns["wear"]
        output = 20 * columns["amount"] * (1 - 0.3 * (wear > 5 + 3 * columns["flag"]) - 0.4 * (wear > 11))
        rewards = output - service * (3 + 4 * (columns["x4"] > 0)) - overhaul * (22 + 14 * (columns["tier"] == "c0"))
        repaired = service * np.where(columns["fraction"] < 0.6, 0.8, 0.1)
        moves = [(run * (0.35 + 0.5 * (columns["x1"] > 0.4)), wear + 1), (repaired, wear - 2), (overhaul, 0 * wear)]
        return CustomerDynamics(rewards, np.zeros(1), {"wear": moves})


class Categories(GenericBusiness):
    """Effects that exist only in interactions with categories, in a product of three columns, and by shop."""

    def compute_dynamics(self, columns):
        _, a, b, c = np.eye(4)
        region_sign = np.where(np.isin(parse_levels(columns["region"]), [0, 3, 4, 7, 9, 10]), 1, -1)
        logit = -2.2 - 0.08 * columns["activity"] + 0.2 * columns["fatigue"]
        logit = logit - 0.7 * a * region_sign * np.sign(columns["fraction"] - 0.5)
        logit = logit - b * (1.6 * ((columns["x4"] > -0.3) & (columns["x5"] < 0.4) & ~columns["flag"]) - 0.4)
        rewards = 10 * columns["amount"] - a - b + c * (2.5 * np.sin(parse_levels(columns["shop"]) ** 2) - 1)
        return CustomerDynamics(rewards, expit(logit), self.build_moves(columns, 0, a))


class NoEffectSkewed(Lending):
    """The actions change nothing, and the baseline depends on the columns that predict the reward."""

    def compute_dynamics(self, columns):
        rewards = 5 * columns["amount"] ** 2 * np.exp(0.4 * columns["x0"]) + columns["activity"]
        hazards = expit(-2.8 + 0.5 * columns["x1"] - 0.05 * columns["activity"])
        return CustomerDynamics(rewards, hazards, self.build_moves(columns, 0, np.zeros(3)), -20.0)


TUNING = {"retention": Retention, "thresholds": Thresholds, "interactions": Interactions, "no effect": NoEffect}
HELD_OUT = {"lending": Lending, "machines": Machines, "categories": Categories, "no effect, skewed": NoEffectSkewed}
