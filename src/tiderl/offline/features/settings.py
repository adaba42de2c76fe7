"""The hyperparameters of the feature learner. `benchmarks/bench_features.py ablation` shows what they are worth."""

from dataclasses import dataclass


@dataclass(frozen=True)
class FeatureSettings:
    """None of them depends on the unit of the reward. Penalties are subtracted from a term's log prior odds."""

    max_training_rows: int = 1_000_000  # beyond it, the models are fitted on a sample of the episodes

    # The search for terms
    round_count: int = 6
    max_order: int = 3  # factors in a term
    pair_count: int = 4  # screened pairs of columns that a round follows up
    parent_count: int = 16  # current terms that a round tries to extend
    proposal_count: int = 20  # new factors in a round
    term_penalty: float = 0.5
    interaction_penalty: float = 2.0  # for each factor after the first
    sample_count: int = 100  # subsets of terms that are averaged

    # The policy
    policy_iteration_count: int = 3
    temperature: float = 1.0  # in standard errors of the mean TD error


DEFAULTS = FeatureSettings()
