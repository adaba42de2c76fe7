"""The guarantees of Rank et al. (2024). They assume rewards between 0 and 1, and their bounds are very loose."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from tiderl._base.errors import InputError, require_choice, require_count, require_number


@dataclass(frozen=True)
class Sensitivity:
    """How strongly a world responds (Assumption 1), in Euclidean norms.

    Attributes:
        transitions_to_policy: The change in the next transitions for a unit change in the deployed occupancy, ι_p.
        rewards_to_policy: The same for the next rewards, ι_r.
        transitions_to_transitions: ε_pp.
        transitions_to_rewards: ε_pr.
        rewards_to_transitions: ε_rp.
        rewards_to_rewards: ε_rr.
        largest_step: The largest change of the model in one round (Definition 2).
        overlap: The largest ratio of a best response to the behaviour's occupancy (Assumption 3), B.
    """

    transitions_to_policy: float
    rewards_to_policy: float
    transitions_to_transitions: float
    transitions_to_rewards: float
    rewards_to_transitions: float
    rewards_to_rewards: float
    largest_step: float
    overlap: float

    @property
    def to_policy(self) -> float:
        """ι."""
        return self.transitions_to_policy + self.rewards_to_policy

    @property
    def to_transitions(self) -> float:
        """ε_p."""
        return self.transitions_to_transitions + self.rewards_to_transitions

    @property
    def to_rewards(self) -> float:
        """ε_r."""
        return self.transitions_to_rewards + self.rewards_to_rewards

    @property
    def to_model(self) -> float:
        """ε, the larger of the two."""
        return max(self.to_transitions, self.to_rewards)


@dataclass(frozen=True)
class Guarantee:
    """The conditions and the conclusion of one theorem.

    Attributes:
        theorem: Its number in the paper.
        failure: Why it does not apply, or None if it does. The other fields are then None.
        least_regularization: The regularization must be above this.
        regularization: The value for which the next three are computed.
        delay: The rounds between retrainings.
        retrainings: After this many, the occupancy is within the radius of the stable point.
        samples: The samples for that last retraining. None for a known model.
    """

    theorem: int
    failure: str | None = None
    least_regularization: float | None = None
    regularization: float | None = None
    delay: int | None = None
    retrainings: int | None = None
    samples: float | None = None


class Constants(NamedTuple):
    """α and β of Definition 4: λ times the best response's sensitivity to the rewards, and to the transitions."""

    rewards: float
    transitions: float


def constants(states: int, discount: float) -> Constants:
    """Return α and β of Definition 4 for this number of `states`."""
    horizon = 1 / (1 - discount)
    root = math.sqrt(7)
    linear = (4 * root * discount + 3 * math.sqrt(6)) * states * horizon**2
    return Constants(
        math.sqrt(3) + root * states**1.5 * horizon**2, linear + 18 * root * discount * states**2.5 * horizon**4
    )


def regularization_gap(regularization: float, discount: float) -> float:
    """Return λ / (2 (1 − γ)²), Theorem 7's bound on a stable point's suboptimality in its own model."""
    return regularization / (2 * (1 - discount) ** 2)


def guarantee(
    method: str,
    sensitivity: Sensitivity,
    states: int,
    actions: int,
    discount: float,
    *,
    sampled: bool = False,
    radius: float = 0.1,
    risk: float = 0.05,
    growth: float = 1.1,
    regularization: float | None = None,
) -> Guarantee:
    """Theorems 8 and 9 (RR), 10 and 11 (DRR) and 12 (MDRR), for a known and a sampled model.

    Args:
        method: "rr", "drr" or "mdrr".
        sensitivity: The world's sensitivity constants.
        states: The number of states.
        actions: The number of actions.
        discount: The discount factor.
        sampled: Whether the model is sampled. MDRR has a theorem only for that.
        radius: The distance from the stable point to reach, δ.
        risk: The probability of failure, p.
        growth: MDRR's v.
        regularization: By default twice the minimum that the theorem allows.
    """
    require_choice("method with a theorem", method, ("rr", "drr", "mdrr"))
    require_count("states", states)
    require_count("actions", actions)
    require_number("discount", discount, 0, 1 - 1e-12)
    require_number("radius", radius, above=True)
    require_number("risk", risk, 0, 1, above=True)
    if method == "mdrr" and not sampled:
        raise InputError("MDRR has a theorem only for a sampled model.")
    theorem = {"rr": 8 + sampled, "drr": 10 + sampled, "mdrr": 12}[method]
    to_policy = sensitivity.to_policy
    to_model = sensitivity.to_model
    if max(to_policy, to_model) >= 1:
        return Guarantee(
            theorem, f"Assumption 1 needs ι and ε below 1, but they are {to_policy:.3g} and {to_model:.3g}"
        )
    if sampled and not math.isfinite(sensitivity.overlap):
        return Guarantee(theorem, "Assumption 3 fails: a best response takes an action that the behaviour never does")
    if method == "mdrr" and growth * to_model <= 1:
        return Guarantee(theorem, f"it needs growth above 1/ε, but growth is {growth:g} and ε is {to_model:.3g}")
    terms = _TheoremTerms(theorem, sensitivity, states, actions, discount, radius, risk)
    minimum = terms.compute_min_regularization()
    selected = (2 * minimum or 1.0) if regularization is None else regularization
    if selected <= minimum:
        return Guarantee(theorem, f"it needs a regularization above {minimum:.3g}", minimum)
    retrainings = terms.compute_retrainings(selected)
    samples = terms.compute_samples(selected, retrainings) if sampled else None
    return Guarantee(theorem, None, minimum, selected, terms.compute_delay(growth), retrainings, samples)


class _TheoremTerms:
    """The formulas of one theorem, with the free parameters set as in the informal statements of the paper."""

    def __init__(
        self,
        theorem: int,
        sensitivity: Sensitivity,
        states: int,
        actions: int,
        discount: float,
        radius: float,
        risk: float,
    ) -> None:
        self.theorem = theorem
        self.sensitivity = sensitivity
        self.states = states
        self.actions = actions
        self.radius = radius
        self.risk = risk
        self.horizon = 1 / (1 - discount)
        self.alpha, self.beta = constants(states, discount)
        self.coupling = max(self.alpha, self.beta) * sensitivity.to_policy / (1 - sensitivity.to_model)  # φι / (1 − ε)
        self.a_squared = self.coupling / 10 or 0.1  # a², which trades regularization against samples
        self.pairs = (  # the (x_p, x_r) of Theorem 9
            (sensitivity.transitions_to_policy, sensitivity.rewards_to_policy),
            (sensitivity.transitions_to_transitions, sensitivity.rewards_to_transitions),
            (sensitivity.transitions_to_rewards, sensitivity.rewards_to_rewards),
        )
        self.margin = (1 - max(sensitivity.to_policy, sensitivity.to_model)) / 2  # ζ

    def compute_min_regularization(self) -> float:
        alpha = self.alpha
        beta = self.beta
        sensitivity = self.sensitivity
        a_squared = self.a_squared
        coupling = self.coupling
        exact = max(beta / (1 - sensitivity.to_transitions), alpha / (1 - sensitivity.to_rewards))
        if self.theorem == 8:
            return exact
        if self.theorem == 9:
            return max(exact, *((alpha * r + beta * p) / (1 - self.margin - r - p) for p, r in self.pairs))
        if self.theorem == 10:
            return 2 * coupling
        # The paper's condition does not make its own rate less than 1 (Lemma 6 has b for b²), so the last term does.
        contracting = ((math.sqrt(a_squared) + math.sqrt(a_squared + 4.8 * coupling)) / 2) ** 2
        return max(5.76 * a_squared, a_squared + coupling * (1 + 1 / (4.8 * a_squared)), contracting)

    def compute_retrainings(self, regularization: float) -> int:
        alpha = self.alpha / regularization
        beta = self.beta / regularization
        sensitivity = self.sensitivity
        distance = 2 * self.horizon
        if self.theorem <= 9:
            distance += (1 + math.sqrt(2)) * math.sqrt(self.states * self.actions)
        rate = {
            8: max(sensitivity.to_policy, sensitivity.to_transitions + beta, sensitivity.to_rewards + alpha),
            9: self.margin + max((alpha + 1) * r + (beta + 1) * p for p, r in self.pairs),
            10: 2 * self.coupling / regularization,
        }.get(self.theorem, math.sqrt(self.a_squared / regularization) + 1.2 * self.coupling / regularization)
        return _count_contractions(distance / self.radius, rate) + (self.theorem != 10)

    def compute_delay(self, growth: float) -> int:
        to_policy = self.sensitivity.to_policy
        to_model = self.sensitivity.to_model
        if self.theorem <= 9 or to_policy == 0:
            return 1
        ratio = self.sensitivity.largest_step / (self.radius * to_policy) * (1 if self.theorem == 10 else 5)
        if self.theorem == 12:
            ratio *= (1 - to_model) * to_model * (growth - 1) / (growth * to_model - 1)
        return _count_contractions(ratio, to_model)

    def compute_samples(self, regularization: float, retrainings: int) -> float:
        states = self.states
        actions = self.actions
        overlap = self.sensitivity.overlap
        squared = self.horizon**2
        size = states**1.5 * (overlap + math.sqrt(actions)) * self.horizon**3 / self.radius**2
        confidence = math.log(4 * retrainings**2 / self.risk)
        if self.theorem == 12:
            accuracy = self.a_squared / (38 * size)
            norm = 3 * states * squared  # η and H
            covering_term = actions * _compute_positive_log(
                2 * _compute_positive_log(states * actions * overlap * norm / accuracy) / accuracy
            )
            return (covering_term + math.log(1 + 2 * norm / accuracy) + confidence / states) / accuracy**2
        accuracy = (regularization * self.margin**2 if self.theorem == 9 else self.a_squared) / (36 * size)  # μ
        covering_term = (
            2
            * actions
            * _compute_positive_log(
                _compute_positive_log(3 * states**2 * actions * overlap * squared / accuracy) / accuracy
            )
        )
        return (
            actions * confidence + _compute_positive_log(12 * states * squared / accuracy) + covering_term
        ) / accuracy**2


def _count_contractions(ratio: float, rate: float) -> int:
    """Return how many contractions by `rate` shrink a distance by the factor `ratio`, and at least 1."""
    return max(1, math.ceil(_compute_positive_log(ratio) / -math.log(rate))) if rate > 0 else 1


def _compute_positive_log(number: float) -> float:
    return math.log(max(number, 1.0))
