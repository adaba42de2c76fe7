"""The tuned constants of `update` and `assess`. docs/methods.md explains them, and has the ablation table."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Hyperparameters:
    """None of them depends on the unit of the reward."""

    # Evaluation
    fold_count: int = 10  # half as many in a large log
    feature_fold_count: int = 3  # with raw features, where a fit costs far more
    max_periods: int = 64  # finer time periods are merged
    variance_pooling: float = 1000.0  # rows, as which a state's variance counts in that of each of its actions
    min_freedom: float = 4.0  # of the t quantile, where a few of many clusters carry the weight
    max_fold_covariance: float = 1.0  # relative to the variance within the folds
    adaptive_correction: float = 2.0  # the posterior's weight, per fraction of the rows that earlier updates chose
    min_checked_count: float = 3.0  # rows below which the score's model keeps a pair near its state's level
    frontier_threshold: float = 2.0  # the z-score from which the rarest states count as worse than the others
    min_support: float = 0.9  # the fraction of a policy's traffic that must have data for `assess` to give an estimate

    # Markov check
    markov_threshold: float = 3.3  # the z-score at which n-step returns overrule the Markov model
    min_effective_rows: float = 100.0  # of an n-step estimate that may do so
    min_uncensored_fraction: float = 0.2  # of the rows, whose next n steps it needs
    propensity_pooling: float = 8.0  # rows, as which a state's overall action shares count in one period's
    min_late_start_fraction: float = 0.05  # of the episodes, to tell calendar time from age

    # Tabular proposal. Sizes are in standard deviations of one step's `r + γ V(s')`.
    baseline_pooling: float = 32.0  # the most rows as which similar states count in an estimated baseline
    restart_count: float = 1.0  # pseudo-transitions from each state to a random logged state
    coefficient_size: float = 0.02  # the prior size of a regression coefficient
    baseline_trust: float = 0.6  # the prior advantage of the baseline's frequent actions, in prior standard deviations
    reward_slope: float = 0.5  # the prior fraction of an immediate reward difference that lasts; 0 omits that feature
    outlier_ratio: float = 6.0  # a pair that looks good with this multiple of the usual variance keeps its own variance
    pessimism: float = 0.6  # posterior standard deviations subtracted from each action value
    switch_gap: float = 0.35  # posterior standard deviations below the best action at which one gets probability 0
    tie_gap: float = 0.1  # actions this close to the best one share the probability that is released

    # Risk and decision
    shortfall_fraction: float = 0.25  # of `risk`: the limit on the expected loss, with gains counted as 0
    scale_bounds: tuple[float, float] = (0.1, 2.0)  # on the unit of `risk`, relative to the spread of the rewards
    selection_discount: float = 0.9  # standard deviations subtracted from the in-sample estimate, as a prior mean
    prior_width: float = 0.4  # that prior's further standard deviation, as a fraction of the in-sample estimate
    exploration_cost: float = 0.05  # the limit on its cost, as a fraction of the lift plus its standard error
    min_exploration_weight: float = 0.02  # of any permitted action, beside 0.5 for the best, to notice a change
    exploration_reserve: float = 0.2  # the fraction of the risk that the step leaves for exploration
    look_boundary: float = 2.2  # "deploy" needs a z-score of sqrt(look_boundary² + log(deployments))
    start_share_bounds: tuple[float, float] = (0.05, 0.5)

    # Response
    response_rates: tuple[float, ...] = (0.1, 0.25, 0.5, 1.0)  # fractions of the response per deployment
    spike_size: float = 0.27  # the usual size of the response to a policy, relative to its lift
    slab_size: float = 2.0  # the size of a large one
    slab_probability: float = 0.01  # its prior probability
    drift_size: float = 0.02  # the prior size of the change in one deployment that is no response
    response_allowance: float = 0.05  # the fraction of the lift that offsets an expected loss from the response
    trust_radius: float = 3.5  # an action's share moves at most this times √risk beyond the shares already tried
    change_level: float = 1e-4  # the p-value below which older deployments count for less
    probe_duration: int = 3  # deployments for which solver "anticipating" explores one action


DEFAULTS = Hyperparameters()
