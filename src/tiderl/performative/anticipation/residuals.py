"""Each round's policy, and each pair's mean temporal-difference residual against the pooled model estimate."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tiderl._base.arrays import Array
from tiderl._linalg import bellman
from tiderl._linalg.bellman import Mdp
from tiderl.core.model.table import OutcomeTable, convert_to_mdp


class Exposure(NamedTuple):
    """What a world may adapt to. Arrays are `[..., s, a]`."""

    policy: Array
    visits: Array  # the shares of the occupancy

    @staticmethod
    def from_occupancy(policy: Array, occupancy: Array) -> Exposure:
        return Exposure(policy, occupancy / occupancy.sum())


class ValueTerm(NamedTuple):
    """What an occupancy `occupancy[s, a]` gains on its pooled value, in a world that has adapted to something."""

    occupancy: Array
    exposure: Exposure


class DeployedRound(NamedTuple):
    """Arrays are `[s, a]`. With hidden state, s is a phase and an agent state."""

    policy: Array
    occupancy: Array  # the policy's, in the estimated model
    counts: OutcomeTable


class ResidualHistory(NamedTuple):
    """Arrays are `[deployment, s, a]`, oldest first."""

    policies: Array
    visits: Array  # the shares of the occupancy
    counts: Array
    residuals: Array  # by how much the mean of `r + γ V(s')` beat the pooled estimate's; 0 without data
    squares: Array  # [s, a]: of `r + γ V(s')` about each deployment's mean, as far as the outcomes differ
    action_values: Array  # [s, a]: the pooled mean of that
    earned: float  # in a step, by the last policy

    @staticmethod
    def from_rounds(
        deployments: Sequence[DeployedRound], pooled: Mdp, values: Array, discount: float
    ) -> ResidualHistory:
        """`values[s]` is the V by which a change in the transitions counts as one in the rewards."""
        policies, occupancies, tables = zip(*deployments, strict=True)
        visits = np.array(occupancies)
        expected = bellman.compute_action_values(pooled, values).ravel()
        sizes = np.diff([each.offsets for each in tables]).ravel()
        _, target, _, weight, reward, ends = (np.concatenate(column) for column in zip(*tables, strict=True))
        rows = np.repeat(np.arange(len(sizes)), sizes)
        gained = reward + discount * values[target] * ~ends - expected[rows % expected.size]
        counts = np.bincount(rows, weight, len(sizes)).reshape(visits.shape)
        sums = np.bincount(rows, weight * gained, len(sizes)).reshape(visits.shape)
        residuals = sums / np.where(counts > 0, counts, 1)
        squares = np.bincount(rows % expected.size, weight * (gained - residuals.ravel()[rows]) ** 2, expected.size)
        return ResidualHistory(
            policies=np.array(policies),
            visits=visits / visits.sum(axis=(1, 2), keepdims=True),
            counts=counts,
            residuals=residuals,
            squares=squares.reshape(visits.shape[1:]),
            action_values=expected.reshape(visits.shape[1:]),
            earned=float(np.vdot(visits[-1], pooled.reward) / visits[-1].sum()),
        )


def build_pooled_mdp(counts: OutcomeTable, actions: int, discount: float) -> tuple[Mdp, Array]:
    """The estimated model, in which a pair without data pays 0 and leads nowhere, and the mask of pairs with data."""
    view = convert_to_mdp(counts, actions, discount)
    covered = view.reward > -np.inf
    return view._replace(reward=np.where(covered, view.reward, 0.0)), covered
