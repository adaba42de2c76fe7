"""Large MDPs for `bench_mdp.py`, as (sparse transitions, rewards, start), and Storm's view of them."""

import numpy as np
import stormpy
from families import FAMILIES, _assemble_mdp
from scipy import stats


def build_lost_sales(state_count):
    """An inventory with orders of up to 5 and binomial demand. The lead time grows with `state_count`."""
    pipeline_count = 6 ** int(np.log(state_count / 10) / np.log(6))
    stock_count = state_count // pipeline_count
    stock, pipeline = np.divmod(np.arange(stock_count * pipeline_count), pipeline_count)
    arrival, open_orders = np.divmod(pipeline, pipeline_count // 6)
    quantities = np.arange(6)
    demand_pmf = stats.binom.pmf(quantities, 5, 0.5)
    remaining = np.maximum(stock[:, None] - quantities, 0)
    next_stock = np.minimum(remaining + arrival[:, None], stock_count - 1)
    targets = next_stock[:, None] * pipeline_count + (6 * open_orders[:, None] + quantities)[..., None]
    costs = (remaining + 4 * np.maximum(quantities - stock[:, None], 0)) @ demand_pmf
    return _assemble_mdp(targets, demand_pmf, -np.repeat(costs[:, None], 6, axis=1))


def build_random(state_count):
    """Four actions with three random successors each."""
    random = np.random.default_rng(1)
    targets = random.integers(state_count, size=(state_count, 4, 3))
    return _assemble_mdp(targets, random.dirichlet(np.ones(3), (state_count, 4)), random.random((state_count, 4)))


LARGE_FAMILIES = {
    "slippery grid": (FAMILIES["grid"], 100_000),
    "tandem queue": (FAMILIES["queues"], 100_000),
    "lost sales": (build_lost_sales, 194_400),
    "random": (build_random, 100_000),
}


def to_storm(transitions, rewards):
    builder = stormpy.datastructures.SparseMatrixBuilder[float](force_dimensions=False, has_custom_row_grouping=True)
    entries = transitions.tocoo()
    row_groups = list(range(0, rewards.size, rewards.shape[1]))
    builder.add_next_values(entries.row.tolist(), entries.col.tolist(), entries.data.tolist(), row_groups)
    labeling = stormpy.models.StateLabeling(len(rewards))
    labeling.add_label("init")
    labeling.add_label_to_state("init", 0)
    reward_model = stormpy.models.SparseRewardModel[float](None, rewards.ravel().tolist())
    components = stormpy.models.SparseModelComponents[float](builder.build(), labeling, {"": reward_model})
    return stormpy.models.SparseMdp[float](components)
