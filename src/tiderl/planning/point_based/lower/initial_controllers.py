"""The controllers that initialise the lower bound: blind policies, and winning strategies of belief-support games."""

import numpy as np

from tiderl._base.arrays import Array
from tiderl.core.model.table import expand_rows
from tiderl.planning.point_based.blocks import BlockLayout
from tiderl.planning.point_based.controller import BlockController
lazy from tiderl.planning.point_based.lower.support_games import ReachabilityGame, SafetyGame

_MAX_PAIRS = 500_000  # of all blind controllers together
_MAX_CYCLE_LENGTH = 47


def build_initial_controllers(
    layout: BlockLayout, q_upper_bound: Array, random: np.random.Generator
) -> list[BlockController]:
    """`q_upper_bound[block state, action]` ranks the actions of each block.

    Backups only add prefixes to existing nodes, so some initial node must already have a finite value at a belief.
    """
    dynamics = layout.dynamics
    state_count, action_count = dynamics.reward.shape
    block_q = np.add.reduceat(q_upper_bound, dynamics.blocks["offset"])
    greedy_action = block_q.argmax(axis=1)
    feasible_action = np.where(block_q > -np.inf, np.arange(action_count), greedy_action[:, None]).T  # [action, block]
    actions = feasible_action[np.argsort(-dynamics.reward.mean(axis=0), kind="stable")]
    actions = actions[: max(1, _MAX_PAIRS // state_count)]
    if state_count <= _MAX_PAIRS // 4:
        actions = np.vstack([actions, greedy_action])
    constant = _build_blind_controller(layout, actions, np.arange(len(actions)))
    controllers = [constant]
    if layout.model.criterion.is_undiscounted_total:
        length = min(_MAX_CYCLE_LENGTH, 1 + 4 * _MAX_PAIRS // state_count)
        cycle = feasible_action[random.integers(action_count, size=length)]
        controllers.append(_build_blind_controller(layout, cycle, np.roll(np.arange(length), -1)))
        is_solved = np.zeros(len(dynamics.blocks), bool)
        for controller in controllers:
            is_solved[
                controller.block[np.minimum.reduceat(controller.values, controller.pair_offsets[:-1]) > -np.inf]
            ] = 1
        if not is_solved.all():
            game = ReachabilityGame(constant, is_required=not is_solved[: layout.root_count].all())
            controllers.append(game.build_controller())
    if (block_q.max(axis=1) == -np.inf).any():
        greedy = _build_blind_controller(layout, greedy_action[None], np.zeros(1, np.int64))
        controllers.append(SafetyGame(greedy, q_upper_bound).build_controller())
    return controllers


def _build_blind_controller(layout: BlockLayout, actions: Array, next_row: Array) -> BlockController:
    """Create a node for each entry of `actions[row, block]`, which moves to `next_row[row]` after any observation."""
    row_count, block_count = actions.shape
    dynamics = layout.dynamics
    block = np.tile(np.arange(block_count), row_count)
    node, branch = expand_rows(dynamics.branch_offsets, block * dynamics.reward.shape[1] + actions.ravel())
    edges = next_row[node // block_count] * block_count + dynamics.branches["next_block"][branch]
    return BlockController(layout, block, actions.ravel(), edges, np.arange(layout.root_count))
