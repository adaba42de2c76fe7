"""Small applied models and worlds, written as a user would write them. They are illustrative, not fitted to data."""

from functools import partial

import numpy as np

from tiderl._base.errors import require_count, require_number
from tiderl.core.exact.evaluation import compute_occupancy
from tiderl.core.model.model import Model
from tiderl.core.policy.policy import TablePolicy
from tiderl.examples.intervention import MOVES, find_neighbors
from tiderl.performative.world import World, gradual

_PRICES = np.array([0.6, 0.8, 1.0, 1.2])
_HALF_RESISTANCE_SHARE = 0.5  # The share of days on a drug at which half of the bacteria resist it.


def tiger() -> Model:
    """The classic: listen for the tiger, or open one of two doors."""
    uniform = np.full((2, 2), 0.5)
    doors = ["left", "right"]
    return Model.from_arrays(
        np.stack([np.eye(2), uniform, uniform], axis=1),
        [[-1, -100, 10], [-1, 10, -100]],
        discount=0.95,
        emissions=np.array([[[0.85, 0.15], [0.15, 0.85]], uniform, uniform]),
        states=[f"tiger-{door}" for door in doors],
        actions=["listen", "open-left", "open-right"],
        observations=[f"hear-{door}" for door in doors],
    )


def maintenance() -> Model:
    """A machine wears unseen. Its output hints at the wear, an inspection nearly tells, and a repair undoes it."""
    wear = np.array([[0.88, 0.12, 0], [0, 0.8, 0.2], [0, 0, 1]])
    output = [[0.9, 0.1], [0.7, 0.3], [0.3, 0.7]]
    inspection = [[0.98, 0.02], [0.1, 0.9], [0, 1]]
    return Model.from_arrays(
        np.stack([wear, wear, np.eye(3)[[0, 0, 0]]], axis=1),
        [[1, 0.7, -1], [0.5, 0.2, -1], [-0.5, -0.8, -2]],
        [1, 0, 0],
        0.95,
        emissions=np.array([output, inspection, [[1, 0]] * 3]),
        states=["good", "worn", "broken"],
        actions=["run", "inspect", "repair"],
        observations=["fine", "faulty"],
    )


def routing(side: int = 5, congestion: float = 1.0, rate: float = 0.3) -> World:
    """Drivers on a square of streets head for the nearest depot. Where traffic builds up, they get stuck more often.

    >>> routing(side=10).model
    Model(100 states, 4 actions, fully observed, discount 0.9)
    """
    require_count("side", side, 3, 1000)
    require_number("congestion", congestion)
    response = _CongestionResponse(side, congestion)
    layout = tuple("".join(line) for line in np.where(response.is_depot, "G", ".").reshape(side, side))
    return World(response.build_model(np.zeros((side * side, len(MOVES)))), gradual(response, rate), layout)


class _CongestionResponse:
    def __init__(self, side: int, congestion: float) -> None:
        row, column = np.divmod(np.arange(side * side), side)
        self.congestion = congestion
        self.is_depot = (row % 5 == 2) & (column % 5 == 2)
        self.cell = np.arange(side * side)[:, None]
        self.successors = np.stack(np.broadcast_arrays(find_neighbors(side, side), self.cell), axis=-1)

    def __call__(self, model: Model, policy: TablePolicy) -> Model:
        return self.build_model(compute_occupancy(model, policy) / self.is_depot.sum())

    def build_model(self, traffic: np.ndarray) -> Model:
        move_probability = 0.95 / (1 + self.congestion * traffic)
        return Model.from_outcomes(
            state=self.cell[..., None],
            action=np.arange(len(MOVES))[:, None],
            next_state=self.successors,
            probability=np.stack([move_probability, 1 - move_probability], axis=-1),
            reward=-0.1,
            ends=self.is_depot[self.successors],
            states=len(self.is_depot),
            actions=MOVES,
            start=~self.is_depot / (~self.is_depot).sum(),
            discount=0.9,
        )


def pricing(stock: int = 8, rate: float = 0.3) -> World:
    """A shop prices its stock. Customers get used to the prices that they see, and balk at anything above them.

    >>> pricing().model.actions
    ('0.6', '0.8', '1.0', '1.2')
    """
    require_count("stock", stock, 2, 1000)
    return World(_build_shop(stock, reference=1.2), gradual(_update_reference_price, rate))


def _update_reference_price(model: Model, policy: TablePolicy) -> Model:
    action_occupancy = compute_occupancy(model, policy).sum(axis=0)
    return _build_shop(len(model.states), action_occupancy @ _PRICES / action_occupancy.sum())


def _build_shop(stock: int, reference: float) -> Model:
    levels = np.arange(stock)
    purchase_probability = 1 / (1 + np.exp(4 * (_PRICES - 1) + 3 * (_PRICES - reference)))
    transitions = np.zeros((stock, len(_PRICES), stock))
    transitions[levels, :, levels - 1] = purchase_probability  # The last sale triggers a restock.
    transitions[levels, :, levels] = 1 - purchase_probability
    rewards = purchase_probability * (_PRICES - 0.3) - 0.02 * levels[:, None]
    return Model.from_arrays(transitions, rewards, states=levels + 1, actions=_PRICES)


def audience(fatigue: float = 1.0, rate: float = 0.2) -> World:
    """A recommender shows a hit or a niche item, and sees only clicks.

    A user who is fresh clicks on hits, and one who is tired of them does not. A niche item earns less, but refreshes.
    At first nobody tires. The more hits the audience is shown, the faster it does, in proportion to `fatigue`.

    >>> audience().model.observations
    ('skip', 'click')
    """
    require_number("fatigue", fatigue, 0, 1)
    return World(_build_audience(fatigue_probability=0.0), gradual(partial(_update_fatigue, fatigue), rate))


def _update_fatigue(fatigue: float, model: Model, policy: TablePolicy) -> Model:
    action_occupancy = compute_occupancy(model, policy).sum(axis=0)
    return _build_audience(fatigue * (0.6 + 0.35 * action_occupancy[0] / action_occupancy.sum()))


def _build_audience(fatigue_probability: float) -> Model:
    clicks = np.array([[0.7, 0.3], [0.1, 0.3]])[..., None, None]  # [state, item]
    tired = np.array([[fatigue_probability, 0.0], [1.0, 0.1]])[..., None, None]
    state, item, next_state, clicked = np.indices((2, 2, 2, 2))
    return Model.from_outcomes(
        state=state,
        action=item,
        next_state=next_state,
        observation=clicked,
        reward=clicked,
        probability=np.where(next_state, tired, 1 - tired) * np.where(clicked, clicks, 1 - clicks),
        states=["fresh", "tired"],
        actions=["hit", "niche"],
        observations=["skip", "click"],
        start=[1, 0],
        discount=0.9,
    )


def antibiotics(selection: float = 1.0, rate: float = 0.2) -> World:
    """A clinic treats infections. The more it prescribes a drug, the more bacteria become resistant to that drug.

    Each step is a day, whose cost is the burden of the illness plus the side effects of the drug. Resistance grows with
    the drug's share of all days, in proportion to `selection`. The numbers are illustrative, not medical advice.

    >>> antibiotics().model.actions
    ('wait', 'narrow', 'broad')
    """
    require_number("selection", selection)
    return World(_build_clinic(np.zeros(3)), gradual(partial(_update_resistance, selection), rate))


def _update_resistance(selection: float, model: Model, policy: TablePolicy) -> Model:
    action_occupancy = compute_occupancy(model, policy).sum(axis=0)
    pressure = (selection * action_occupancy / action_occupancy.sum() / _HALF_RESISTANCE_SHARE) ** 2
    return _build_clinic(pressure / (1 + pressure))


def _build_clinic(resistance: np.ndarray) -> Model:
    """`resistance[action]` is the probability that the drug has no effect."""
    untreated = np.array([[0.25, 0.70, 0.05, 0.00], [0.00, 0.12, 0.76, 0.12], [0.00, 0.00, 0.06, 0.94]])
    treated = np.array([[0.60, 0.40, 0.00, 0.00], [0.20, 0.45, 0.35, 0.00], [0.00, 0.15, 0.45, 0.40]])
    efficacy = (np.array([0.0, 0.5, 1.0]) * (1 - resistance))[:, None]
    return Model.from_outcomes(
        state=np.arange(3)[:, None, None],
        action=np.arange(3)[:, None],
        next_state=[0, 0, 1, 2],
        ends=[True, False, False, False],  # The first outcome is recovery.
        probability=efficacy * treated[:, None] + (1 - efficacy) * untreated[:, None],
        reward=(np.array([[1.0], [2.0], [6.0]]) + np.array([0.0, 0.05, 0.15]))[..., None],
        states=["mild", "moderate", "severe"],
        actions=["wait", "narrow", "broad"],
        start=[0.7, 0.25, 0.05],
        discount=0.98,
        costs=True,
    )
