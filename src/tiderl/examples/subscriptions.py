"""A simulated subscription business with a small Markov state. It is illustrative, not fitted to data."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit
lazy import polars as pl

from tiderl._base.arrays import Array
from tiderl._base.errors import InputError, require_count
from tiderl._jit.random_streams import create_generator
from tiderl.core.policy.policy import Policy


class BusinessDesign(NamedTuple):
    """The parameters of a business. Its states are all combinations of the columns' values, the last changing fastest.

    Attributes:
        baseline: The deployed policy, as `[state, action]`.
        initial_distribution: The state distribution of new customers.
        compute_dynamics: Maps the moving average of each action's frequency to the transitions `[s, a, s']`, whose rows
            sum to 1 minus the probability of leaving, and the mean rewards `[s, a]`.
        adaptation_rate: The weight of the latest week in that moving average.
    """

    columns: Mapping[str, tuple[Any, ...]]
    actions: tuple[str, ...]
    baseline: Array
    initial_distribution: Array
    compute_dynamics: Callable[[Array], tuple[Array, Array]]
    reward_std: float
    discount: float
    adaptation_rate: float = 0.2


class WeeklyTransitions(NamedTuple):
    """One step of each customer. Where `terminated`, `next_state` is that of the new customer who replaces them."""

    customer: Array
    age: Array  # weeks in the log
    state: Array
    action: Array
    reward: Array
    next_state: Array
    terminated: Array


class Business:
    """A fixed number of customers. Each one who leaves is replaced by a new customer."""

    def __init__(self, design: BusinessDesign, customers: int, seed: int = 0) -> None:
        require_count("customers", customers, 1, 10_000_000)
        self.design = design
        self.segments = list(product(*design.columns.values()))
        self.week_count = 0
        self._random = create_generator(seed)
        transitions, _ = design.compute_dynamics(design.initial_distribution @ design.baseline)
        chain = np.einsum("sa,sat->st", design.baseline, transitions)
        stationary = np.linalg.solve(np.eye(len(chain)) - 0.999 * chain.T, design.initial_distribution).clip(0)
        stationary /= stationary.sum()
        self._action_frequencies = stationary @ design.baseline
        self._state = self._random.choice(len(stationary), customers, p=stationary)
        self._customer = np.arange(customers)
        self._age = np.zeros(customers, int)
        self.start_counts = np.zeros(len(stationary))  # the customers so far, by the state of their first row

    @property
    def customers(self) -> pl.DataFrame:
        """The customers of the coming week, with their ids and state columns."""
        segments = pl.DataFrame(self.segments, list(self.design.columns), orient="row")[self._state]
        return segments.insert_column(0, pl.Series("customer", self._customer))

    def week(self, policy: Policy | None = None) -> pl.DataFrame:
        """Simulate one week under `policy`, by default the baseline, and return one row for each customer."""
        customers = self.customers
        week = self.simulate_week(self.tabulate_policy(policy))
        return customers.insert_column(0, pl.Series("week", np.full(len(customers), self.week_count))).with_columns(
            action=pl.Series(self.design.actions)[week.action], reward=week.reward.round(2), left=week.terminated
        )

    def apply_actions(self, assignments: pl.DataFrame) -> pl.DataFrame:
        """Simulate one week of the actions that `assign` drew for `customers`, and return each one's outcome."""
        actions = self.customers.join(assignments, "customer", "left", maintain_order="left")["action"]
        indices = actions.cast(pl.Enum(self.design.actions)).to_physical().to_numpy()
        week = self._simulate_actions(indices, np.bincount(indices, minlength=len(self.design.actions)) / len(indices))
        return pl.DataFrame({"customer": week.customer, "reward": week.reward.round(2), "left": week.terminated})

    def value(self, policy: Policy | None = None) -> float:
        """The true expected discounted return of `policy` under this week's dynamics, from a customer's first row."""
        transitions, rewards = self.compute_dynamics()
        probabilities = self.tabulate_policy(policy)
        chain = np.einsum("sa,sat->st", probabilities, transitions)
        policy_rewards = (probabilities * rewards).sum(axis=1)
        values = np.linalg.solve(np.eye(len(chain)) - self.design.discount * chain, policy_rewards)
        start_weights = self.start_counts if self.week_count else self.design.initial_distribution
        return float(np.average(values, weights=start_weights))

    def tabulate_policy(self, policy: Policy | None) -> Array:
        """Return `policy` as `[state, action]`, with the baseline in each segment that it does not know."""
        probabilities = self.design.baseline.copy()
        if policy is None:
            return probabilities
        for state, segment in enumerate(self.segments):
            with suppress(InputError):
                distribution = policy.distribution(segment if len(segment) > 1 else segment[0])
                probabilities[state] = [distribution.get(action, 0) for action in self.design.actions]
        return probabilities

    def simulate_week(self, probabilities: Array) -> WeeklyTransitions:
        """Simulate one week under the policy `probabilities[state, action]`."""
        action = self._sample_columns(probabilities, self._state)
        return self._simulate_actions(action, probabilities[self._state].mean(axis=0))

    def _simulate_actions(self, action: Array, frequencies: Array) -> WeeklyTransitions:
        transitions, rewards = self.compute_dynamics()
        state_count, action_count = rewards.shape
        state = self._state
        outcomes = np.concatenate([transitions, 1 - transitions.sum(axis=2, keepdims=True)], axis=2).clip(0)
        next_state = self._sample_columns(outcomes.reshape(rewards.size, -1), state * action_count + action)
        reward = rewards[state, action] + self._random.normal(0, self.design.reward_std, len(state))
        terminated = next_state == state_count
        next_state[terminated] = self._random.choice(state_count, terminated.sum(), p=self.design.initial_distribution)
        week = WeeklyTransitions(self._customer, self._age, state, action, reward, next_state, terminated)

        self.week_count += 1
        self.start_counts += np.bincount(state[self._age == 0], minlength=state_count)
        change = frequencies - self._action_frequencies
        self._action_frequencies = self._action_frequencies + self.design.adaptation_rate * change
        self._state = next_state
        self._customer = np.where(terminated, self._customer.max() + np.cumsum(terminated), self._customer)
        self._age = np.where(terminated, 0, self._age + 1)
        return week

    def compute_dynamics(self) -> tuple[Array, Array]:
        """Compute the true transitions and rewards of the coming week."""
        return self.design.compute_dynamics(self._action_frequencies)

    def _sample_columns(self, probabilities: Array, rows: Array) -> Array:
        """Sample one column index from each of `probabilities[rows]`."""
        bounds = np.cumsum(probabilities, axis=1)
        bounds = bounds / bounds[:, -1:] + np.arange(len(probabilities))[:, None]
        return np.searchsorted(bounds.ravel(), rows + self._random.random(len(rows)), "right") % probabilities.shape[1]


class Subscriptions(Business):
    """A subscription business with 90 segments, by plan, tenure and usage, and five actions.

    It responds to the policy: frequent discounts lose their effect and raise churn, and frequent emails lose theirs.

    >>> business = Subscriptions(customers=100)
    >>> business.week().columns
    ['week', 'customer', 'plan', 'tenure', 'usage', 'action', 'reward', 'left']
    """

    def __init__(self, customers: int = 20_000, seed: int = 0) -> None:
        super().__init__(SUBSCRIPTIONS, customers, seed)


def _build_subscription_design() -> BusinessDesign:
    columns = {
        "plan": ("basic", "plus", "family"),
        "tenure": ("new", "settling", "regular", "loyal", "veteran"),
        "usage": ("none", "rare", "light", "steady", "heavy", "daily"),
    }
    actions = ("nothing", "email", "discount", "call", "upsell")
    shape = tuple(map(len, columns.values()))
    plan, tenure, usage = np.indices(shape).reshape(3, -1, 1)
    _, email, discount, call, upsell = np.eye(len(actions))
    price = np.array([4.0, 7.0, 11.0])[plan]

    def compute_dynamics(frequencies: Array) -> tuple[Array, Array]:
        retention_effect = discount * (0.7 - 0.12 * usage) * (1 - frequencies[2]) + call * (0.9 - 0.2 * tenure)
        hazards = expit(
            -2.3 - 0.25 * usage - 0.15 * tenure + 0.15 * plan + 0.3 * frequencies[2] - retention_effect + 0.3 * upsell
        )
        plan_up = (plan < 2) * (0.002 + upsell * 0.008 * np.maximum(usage - 2, 0))
        tenure_up = (tenure < 4) * 0.08
        usage_up = (usage < 5) * (0.1 + email * 0.04 * (1 - frequencies[1]) * (usage < 3))
        usage_down = (usage > 0) * (0.1 + email * 0.03 * (usage > 3))
        transitions = np.zeros((len(price), len(actions), len(price)))
        state, action = np.indices(hazards.shape)
        for (plan_step, p), (tenure_step, q), (usage_step, r) in product(
            [(0, 1 - plan_up), (1, plan_up)],
            [(0, 1 - tenure_up), (1, tenure_up)],
            [(-1, usage_down), (0, 1 - usage_down - usage_up), (1, usage_up)],
        ):
            next_state = np.ravel_multi_index(
                (plan + plan_step, tenure + tenure_step, usage + usage_step), shape, mode="clip"
            )
            transitions[state, action, next_state] += (1 - hazards) * p * q * r
        return transitions, price * (1 - 0.2 * discount) - 0.05 * email - 2.5 * call

    # Discounts for inactive customers and emails for light users; 25% of the actions are uniformly random.
    default_actions = np.select([usage == 0, usage <= 2], [discount, email], np.eye(len(actions))[0])
    initial_distribution = ((tenure == 0) * np.array([0.5, 0.3, 0.2])[plan] / 6).ravel()
    return BusinessDesign(
        columns,
        actions,
        0.75 * default_actions + 0.05,
        initial_distribution,
        compute_dynamics,
        reward_std=1.0,
        discount=0.98,
    )


SUBSCRIPTIONS = _build_subscription_design()
