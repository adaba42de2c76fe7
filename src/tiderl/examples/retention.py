"""Simulated businesses that log raw, wide tables. They are illustrative, not fitted to data."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from datetime import date
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np
import polars as pl
from scipy.special import expit

from tiderl._base.arrays import Array
from tiderl._base.errors import require_count
from tiderl._jit.random_streams import create_generator, sample_weighted
from tiderl.core.policy.policy import Policy

type Columns = dict[str, Array]
type TablePolicyLike = Policy | Callable[[pl.DataFrame], Array] | None


class CustomerDynamics(NamedTuple):
    """One week's dynamics of some customers. Each array broadcasts to `[customer, action]`."""

    rewards: Array
    hazards: Array  # the probability that the episode ends
    moves: dict[str, list[tuple[Array | float, Array]]]  # (probability, next level); otherwise the level stays
    terminal_rewards: Array | float = 0.0  # added when the episode ends


class RawTableBusiness(ABC):
    """A fixed number of customers, each with static columns and a few integer columns that change every week.

    Given its static columns, a customer is a small MDP, so policies are evaluated by a linear solve for each customer.
    """

    actions: ClassVar[tuple[str, ...]]
    level_counts: ClassVar[Mapping[str, int]]  # of each dynamic column
    reward_std: ClassVar[float]
    discount: ClassVar[float] = 0.95
    evaluation_count: ClassVar[int] = 2000  # customers that `value` averages over

    def __init__(self, customers: int = 20_000, seed: int = 0) -> None:
        require_count("customers", customers, 1, 10_000_000)
        self.week_count = 0
        self._random = create_generator(seed)
        self._customers = self.draw_customers(self._random, customers).with_row_index("customer")
        self._next_id = customers
        self.features = self._customers.columns[1:]

    @abstractmethod
    def draw_customers(self, random: np.random.Generator, count: int) -> pl.DataFrame:
        """Draw the feature columns of `count` new customers."""

    @abstractmethod
    def compute_dynamics(self, columns: Columns) -> CustomerDynamics:
        """Compute the true dynamics from feature columns of shape `[customer, 1]`."""

    @abstractmethod
    def compute_baseline(self, columns: Columns) -> Array:
        """Compute the baseline's probabilities `[customer, action]`."""

    @property
    def customers(self) -> pl.DataFrame:
        """The customers of the coming week, with their ids and features."""
        return self._customers

    def week(self, policy: TablePolicyLike = None) -> pl.DataFrame:
        """Simulate one week under `policy`, by default the baseline, and return one row for each customer."""
        table, random = self._customers, self._random
        probabilities = self.compute_probabilities(policy, table)
        actions = sample_weighted(random, probabilities)
        dynamics = self.compute_dynamics(_convert_columns(table))

        def select(values: Array | float) -> Array:
            return np.broadcast_to(values, probabilities.shape)[np.arange(len(table)), actions]

        left = random.random(len(table)) < select(dynamics.hazards)
        rewards = random.normal(select(dynamics.rewards) + left * select(dynamics.terminal_rewards), self.reward_std)
        moved = table
        for name, moves in dynamics.moves.items():
            bounds = np.cumsum([select(probability) for probability, _ in moves], axis=0)
            levels = [select(level) for _, level in moves]
            level = np.select(list(random.random(len(table)) < bounds), levels, table[name].to_numpy())
            moved = moved.with_columns(pl.Series(name, level.clip(0, self.level_counts[name] - 1), table[name].dtype))
        newcomers = self.draw_customers(random, int(left.sum())).with_row_index("customer", self._next_id)
        self._customers = pl.concat([moved.filter(~left), newcomers])
        self._next_id += len(newcomers)
        self.week_count += 1
        return table.select(pl.lit(self.week_count).alias("week"), pl.all()).with_columns(
            action=pl.Series(self.actions)[actions],
            propensity=select(probabilities),
            reward=rewards.round(2),
            left=left,
        )

    def value(self, policy: TablePolicyLike = None) -> float:
        """The true expected discounted return of a new customer under `policy`, by default the baseline."""
        table, starts, rewards, _ = self._customer_mdps
        values = self._solve_values(self.compute_probabilities(policy, table).reshape(rewards.shape))
        return float(values.ravel()[starts].mean())

    def compute_optimal_value(self) -> float:
        """Compute the largest `value` of any policy, by policy iteration."""
        _, starts, rewards, transitions = self._customer_mdps
        values = np.full(rewards.shape[:2], 0.0)
        while True:
            action_values = rewards + self.discount * np.einsum("csat,ct->csa", transitions, values)
            previous, values = values, self._solve_values(np.eye(len(self.actions))[action_values.argmax(axis=2)])
            if np.allclose(values, previous):
                return float(values.ravel()[starts].mean())

    def compute_probabilities(self, policy: TablePolicyLike, table: pl.DataFrame) -> Array:
        """Compute the probabilities `[row, action]` of a policy, of a function of the table, or of the baseline."""
        if policy is None:
            return self.compute_baseline(_convert_columns(table))
        if not isinstance(policy, Policy):
            return policy(table)
        known = policy.predict_probabilities(table)
        return np.column_stack([known.get_column(name, default=np.zeros(len(table))) for name in self.actions])

    def _solve_values(self, probabilities: Array) -> Array:
        _, _, rewards, transitions = self._customer_mdps
        matrices = np.eye(rewards.shape[1]) - self.discount * np.einsum("csa,csat->cst", probabilities, transitions)
        return np.linalg.solve(matrices, (probabilities * rewards).sum(axis=2, keepdims=True))[..., 0]

    @cached_property
    def _customer_mdps(self) -> tuple[pl.DataFrame, Array, Array, Array]:
        """A row for each customer c and state s, the start rows, `rewards[c, s, a]` and `transitions[c, s, a, s']`."""
        customers = self.draw_customers(create_generator(0, 1), self.evaluation_count)
        shape = tuple(self.level_counts.values())
        state_count = math.prod(shape)
        states = pl.DataFrame(dict(zip(self.level_counts, np.indices(shape).reshape(len(shape), -1), strict=True)))
        table = customers.drop(self.level_counts).join(states, how="cross", maintain_order="left_right")
        first_states = np.ravel_multi_index([customers[name].to_numpy() for name in self.level_counts], shape)
        columns = _convert_columns(table)
        dynamics = self.compute_dynamics(columns)
        zeros = np.zeros((len(table), len(self.actions)))
        transitions = (1 - dynamics.hazards + zeros)[..., None]
        for name, count in self.level_counts.items():
            identity = np.eye(count)
            current = identity[columns[name]]
            law = current + sum(
                (probability + zeros)[..., None] * (identity[np.clip(level, 0, count - 1)] - current)
                for probability, level in dynamics.moves[name]
            )
            transitions = (transitions[..., None] * law[..., None, :]).reshape(*zeros.shape, -1)
        rewards = dynamics.rewards + dynamics.hazards * dynamics.terminal_rewards + zeros
        return (
            table.select(self.features),
            np.arange(len(customers)) * state_count + first_states,
            rewards.reshape(len(customers), state_count, -1),
            transitions.reshape(len(customers), state_count, -1, state_count),
        )


def _convert_columns(table: pl.DataFrame) -> Columns:
    return {series.name: series.to_numpy()[:, None] for series in table}


class Retention(RawTableBusiness):
    """A subscription business that logs 14 raw columns, 6 of them irrelevant, and one of four retention actions.

    >>> Retention(customers=100).week().shape
    (100, 20)
    """

    actions = ("nothing", "email", "discount", "call")
    level_counts = frozendict(sessions=10, recent_offers=3)
    reward_std = 2.0

    def draw_customers(self, random: np.random.Generator, count: int) -> pl.DataFrame:
        satisfaction = pl.Series(random.normal(6.5, 2, count).clip(0, 10).round(1))
        return pl.DataFrame(
            {
                "monthly_fee": random.lognormal(3.6, 0.4, count).round(2),
                "age": random.integers(18, 80, count),
                "sessions": random.integers(0, 10, count),
                "recent_offers": np.zeros(count, int),
                "satisfaction": satisfaction.set(pl.Series(random.random(count) < 0.2), None),
                "tickets": random.poisson(1, count),
                "channel": pl.Series(["search", "referral", "coupon", "store"])[random.integers(0, 4, count)],
                "autopay": random.random(count) < 0.5,
                "region": pl.Series(["north", "east", "south", "west"])[random.integers(0, 4, count)],
                "postcode": "P" + pl.Series(random.integers(1000, 4000, count)).cast(pl.String),
                "signup_date": np.datetime64(date(2022, 1, 1)) + random.integers(0, 1500, count),
                "device": pl.Series(["phone", "tablet", "desktop"])[random.integers(0, 3, count)],
                "score_a": random.normal(size=count).round(3),
                "score_b": random.exponential(size=count).round(3),
            }
        )

    def compute_dynamics(self, columns: Columns) -> CustomerDynamics:
        _, email, discount, call = np.eye(4)
        sessions, offers, tickets = columns["sessions"], columns["recent_offers"], columns["tickets"]
        age = (columns["age"] - 48) / 18
        satisfaction = (np.nan_to_num(columns["satisfaction"], nan=6) - 6.5) / 2
        logit = -1.9 - 0.2 * sessions - 0.3 * satisfaction + 0.2 * tickets - 0.4 * columns["autopay"]
        logit = logit - discount * (0.4 + 0.6 * (columns["channel"] == "coupon") - 0.35 * age - 0.25 * offers)
        logit = logit - call * (0.2 + 0.45 * np.minimum(tickets, 3) + 0.25 * age) + 0.15 * email * (1 + age)
        return CustomerDynamics(
            columns["monthly_fee"] / 4 * (1 - 0.2 * discount) - 0.05 * email - 3 * call,
            expit(logit),
            {
                "sessions": [(0.15 + 0.25 * email * expit(-2 * age), sessions + 1), (0.2, sessions - 1)],
                "recent_offers": [(discount, offers + 1), (0.4 * (1 - discount), offers - 1)],
            },
        )

    def compute_baseline(self, columns: Columns) -> Array:
        # Discounts for inactive customers and emails for light users; 40% of the actions are uniformly random.
        sessions = columns["sessions"][:, 0]
        return 0.6 * np.eye(4)[np.select([sessions < 2, sessions < 5], [2, 1], 0)] + 0.1
