"""The interface between a policy learner and the evaluator, shared by tabular states and raw feature columns.

A *context* is what a policy conditions on: a state for a tabular learner, a logged row for a feature learner.
A *cross-fitted policy* is an array `[fold, context, action]` whose slice k was fitted without the episodes of fold k.
The policy that is deployed is the mean over the folds. A fixed policy repeats one slice (`np.broadcast_to`).
"""

from typing import NamedTuple, Protocol, runtime_checkable

from tiderl._base.arrays import Array
from tiderl.core.policy.distributions import reweight_actions
from tiderl.offline.estimates import ScalarEstimate


class Mixture(NamedTuple):
    """The parameters that turn a learner's fit into a policy. Arrays are `[action]`; a scalar applies to all.

    Attributes:
        step: The weight of the learner's proposal against the baseline, from 0 to 1.
        exploration: The weight of the exploration policy against both.
        prices: Subtracted from each action's value before the proposal is chosen, in the unit of the reward.
        baseline_tilt: Log weights on the baseline's actions, for a baseline that exceeds `max_share`.
        exploration_tilt: The same for the exploration policy.
        proposal_tilt: The same for the proposal, where prices alone cannot meet `max_share`.
        default: The distribution that a context falls back to if a mask or a tilt removes all of its actions.
    """

    step: float = 1.0
    exploration: float = 0.0
    prices: Array | float = 0.0
    baseline_tilt: Array | float = 0.0
    exploration_tilt: Array | float = 0.0
    proposal_tilt: Array | float = 0.0
    default: Array | float = 0.0

    def combine(self, proposal: Array, baseline: Array, exploration_policy: Array, action_mask: Array) -> Array:
        """Mix three policies `[..., context, action]`. `action_mask` is False for the forbidden actions."""
        anchor = reweight_actions(baseline, action_mask, self.default, self.baseline_tilt)
        proposal = reweight_actions(proposal, action_mask, self.default, self.proposal_tilt)
        policy = anchor + self.step * (proposal - anchor)
        if not self.exploration:
            return policy
        explorer = reweight_actions(exploration_policy, action_mask, self.default, self.exploration_tilt)
        return policy + self.exploration * (explorer - policy)


class RowPredictions(NamedTuple):
    """The fitted functions of one cross-fitted policy π on each logged row, from the models of that row's fold.

    Attributes:
        action_values: Q^π as `[row, action]`. The evaluator takes V^π = Σ_a π Q^π, also for the next row.
        state_ratios: `[row]`: d^π(s) / d^log(s), where d^π is the expected discounted number of visits of one episode
            and d^log the share of the rows. Its weighted mean over the rows is the discounted episode length.
    """

    action_values: Array
    state_ratios: Array


class ValueModel(Protocol):
    """The nuisance functions of the doubly robust score, fitted on raw feature columns.

    Attributes:
        folds: `[row]`: the fold of each row, from 0. All rows of an episode share one.
        behavior: `[row, action]`: the estimated propensities of all actions, given the row and its time period.
    """

    folds: Array
    behavior: Array

    def predict(self, policies: Array) -> RowPredictions:
        """Fit Q and the state ratio of `policies[fold, row, action]` without each fold, and predict on that fold."""


class PolicyLearner[PolicyType](Protocol):
    """Proposes policies. Nothing that it claims about their value is reported.

    Attributes:
        baseline: `[context, action]`: the policy that was in place, given or estimated.
        action_mask: `[context, action]`: False where an action is forbidden.
    """

    baseline: Array
    action_mask: Array

    @property
    def exploration_policy(self) -> Array:
        """`[context, action]`: where exploration traffic goes."""

    def propose(self, prices: Array | float) -> Array:
        """Return the cross-fitted greedy policy for Q − prices, among the permitted actions with support.

        Called often.
        """

    def compute_scores(self) -> tuple[Array, float]:
        """Scores `[fold, context, action]`, −∞ without support, whose softmax at the temperature is near `propose`."""

    def replan(self, prices: Array | float) -> None:
        """Refit the action values for a policy that pays `prices[action]` in every later step."""

    def compute_occupancy(self, policies: Array) -> Array:
        """Return the expected discounted visits `[context]` under `policies[fold, context, action]`."""

    def build_policy(self, mixture: Mixture) -> PolicyType:
        """Return the policy to deploy: `mixture.combine` of the mean proposal over the folds, for any future input."""


@runtime_checkable
class BayesianLearner(Protocol):
    """A learner with a posterior of its own. That serves as a prior in the risk rule, and is never reported."""

    def estimate_in_sample_lift(self, policies: Array) -> ScalarEstimate:
        """Return the posterior of the lift of `policies[fold, context, action]`."""
