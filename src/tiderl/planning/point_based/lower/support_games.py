"""Qualitative POMDP analysis: games on belief supports, whose winning strategies have a finite value.

Each game extends a blind controller, whose node b is in block b. Those nodes follow the impossible observations.
"""

import functools
from collections import defaultdict
from collections.abc import Container
from itertools import product

import numpy as np

from tiderl._base.arrays import Array
from tiderl._base.errors import InputError
from tiderl._linalg.sparse import Sparse, find_reachable, transpose_matrix
from tiderl.core.model.table import expand_rows
from tiderl.planning.point_based.blocks import BlockLayout, get_branches, get_outcome_offsets
from tiderl.planning.point_based.controller import BlockController

_MAX_SUPPORTS = 100_000
_MIN_SUPPORTS = 2_000  # Up to this many are solved even if the start does not need them.

type Support = tuple[int, tuple[int, ...]]  # a block, and the states in it that have positive probability
type _Move = tuple[int, int, int]  # an action, a branch and a next state


class SafetyGame:
    """Avoid the unavailable actions, in blocks where no action is available in every state.

    It is solved on the fly: each support keeps its highest-ranked action until that leads to a support without any.
    """

    def __init__(self, blind: BlockController, q_upper_bound: Array) -> None:
        self._blind = blind
        self._q_upper_bound = q_upper_bound
        self._list_successors = functools.partial(_list_successors, blind.layout)
        self._actions: dict[Support, list[int]] = {}  # those not yet refuted. The last is the current one.
        self._predecessors: dict[Support, list[Support]] = {}

    def build_controller(self) -> BlockController:
        """Add a node for each safe support."""
        roots = _list_root_supports(self._blind.layout)
        self._solve_supports(roots)
        if not all(self._actions[root] for root in roots):
            raise InputError(
                "no policy can avoid the unavailable actions: states with the same observations have none in common."
            )
        supports = list(self._actions)
        for support in supports:
            if len(supports) < _MIN_SUPPORTS:
                others = (
                    other for action in self._actions[support] for other in self._list_successors(support, action)
                )
                supports += self._solve_supports([other for other in others if other[1]])
        safe = [support for support in supports if self._actions[support]]
        node = {support: len(self._blind.block) + index for index, support in enumerate(safe)}
        actions = [self._actions[support][-1] for support in safe]
        successors = (other for pair in zip(safe, actions, strict=True) for other in self._list_successors(*pair))
        edges = [node.get(other, other[0]) for other in successors]
        return _append_nodes(self._blind, [block for block, _ in safe], actions, edges)

    def _solve_supports(self, supports: list[Support]) -> list[Support]:
        """Find a safe action for each support, or that it has none. Returns the supports that were added."""
        added = [support for support in supports if self._add_support(support)]
        stack = added.copy()
        while stack:
            support = stack.pop()
            actions = self._actions[support]
            while actions:
                successors = [other for other in self._list_successors(support, actions[-1]) if other[1]]
                if all(self._actions.get(other, True) for other in successors):
                    break
                actions.pop()
            if not actions:
                stack += self._predecessors.pop(support, [])
                continue
            for other in successors:
                self._predecessors.setdefault(other, []).append(support)
                if self._add_support(other):
                    added.append(other)
                    stack.append(other)
        return added

    def _add_support(self, support: Support) -> bool:
        """Rank the actions that are available in all states of a new `support`. Returns whether it was new."""
        if support in self._actions:
            return False
        if len(self._actions) == _MAX_SUPPORTS:
            raise InputError(
                f"no policy that avoids the unavailable actions was found among {_MAX_SUPPORTS:,} belief supports. "
                "Give those actions a penalty instead."
            )
        q = self._q_upper_bound[_get_block_states(self._blind.layout, support)].sum(axis=0)
        self._actions[support] = [action for action in np.argsort(q).tolist() if q[action] > -np.inf]
        return True


class ReachabilityGame:
    """Find a proper policy at discount 1: one after which, with probability 1, the rewards stop.

    This is almost-sure reachability (Chatterjee, Doyen and Henzinger 2010) on pairs (support, state). The targets are
    termination, states that have only zero rewards ahead, and supports that are won by a blind node or by actions of
    zero reward. Supports beyond the size limit count as lost.
    """

    def __init__(self, blind: BlockController, is_required: bool) -> None:
        """`is_required` says that no blind policy is proper from the start, which raises the size limit."""
        self._blind = blind
        layout = blind.layout
        self._list_successors = functools.cache(functools.partial(_list_successors, layout))
        self._successors: dict[Support, dict[int, list[Support]]] = {}
        self._blind_node: dict[Support, int] = {}
        outcomes = layout.model.table
        mdp = layout.model.mdp
        terminating = np.bincount(outcomes.rows, outcomes.ends * outcomes.weight, mdp.reward.size)
        self._can_terminate = terminating.reshape(mdp.reward.shape)[layout.state] > 0
        graph = Sparse(mdp.offsets[:: mdp.reward.shape[1]].copy(), mdp.target, mdp.weight)
        has_reward = ((mdp.reward != 0) & (mdp.reward > -np.inf)).any(axis=1)
        self._is_final = ~find_reachable(Sparse(*transpose_matrix(graph)), has_reward.astype(float))[layout.state]
        self._explore_supports(_MAX_SUPPORTS if is_required else _MIN_SUPPORTS)
        self._idle_action = self._find_idle_actions()

    def build_controller(self) -> BlockController:
        """Derandomise the winning strategy by the breakpoint construction, with nodes (support, tracked states).

        A round starts by tracking every state of the support. The node follows the shortest path to a target for the
        first tracked state, and drops that state when an observation deviates from the path. So in each round the true
        state reaches a target with positive probability.
        """
        moves, winning = self._solve_game()
        keys = [(support, self._list_open_states(support)) for support in sorted(winning - self._blind_node.keys())]
        node = {key: len(self._blind.block) + index for index, key in enumerate(keys)}
        actions = []
        edges = []
        for support, tracked in keys:
            action, path_branch, path_state = (
                moves[support, tracked[0]] if tracked else (self._idle_action[support], -1, -1)
            )
            actions.append(action)
            others = [self._list_successors((support[0], (state,)), action) for state in tracked[1:]]
            for branch, successor in enumerate(self._successors[support][action]):
                if not successor[1] or successor in self._blind_node or len(keys) > _MAX_SUPPORTS:
                    edges.append(self._blind_node.get(successor, successor[0]))
                    continue
                states = [path_state] * (branch == path_branch) + [s for other in others for s in other[branch][1][:1]]
                open_states = self._list_open_states(successor)
                key = (successor, tuple(s for s in dict.fromkeys(states) if s in open_states) or open_states)
                if key not in node:
                    node[key] = len(self._blind.block) + len(keys)
                    keys.append(key)
                edges.append(node[key])
        return _append_nodes(self._blind, [support[0] for support, _ in keys], actions, edges)

    def _explore_supports(self, max_size: int) -> None:
        """Search breadth-first until the supports have `max_size` (state, action) pairs."""
        blind = self._blind
        layout = blind.layout
        queue = _list_root_supports(layout)
        is_queued = set(queue)
        for support in queue:
            block, states = support
            nodes: Array = np.arange(block, len(blind.block), len(layout.dynamics.blocks))
            for node in nodes[(blind.values[np.add.outer(blind.pair_offsets[nodes], states)] > -np.inf).all(axis=1)][
                :1
            ]:
                self._blind_node[support] = int(node)
            rewards = layout.dynamics.reward[_get_block_states(layout, support)]
            max_size -= rewards.size
            actions = np.flatnonzero((rewards > -np.inf).all(axis=0)).tolist() if max_size >= 0 else []
            self._successors[support] = {action: self._list_successors(support, action) for action in actions}
            for successors in self._successors[support].values():
                queue += [other for other in dict.fromkeys(successors) if other[1] and other not in is_queued]
                is_queued.update(successors)

    def _list_safe_actions(self, support: Support, region: Container[Support]) -> list[int]:
        options = self._successors[support].items()
        return [
            action for action, successors in options if all(other in region or not other[1] for other in successors)
        ]

    def _find_idle_actions(self) -> dict[Support, int]:
        """Return the greatest set of supports that a blind node wins, or an action of zero reward keeps in the set."""
        layout = self._blind.layout
        region = dict.fromkeys(self._successors, -1)
        while True:
            smaller = dict.fromkeys(self._blind_node, -1)
            for support in region:
                has_reward = layout.dynamics.reward[_get_block_states(layout, support)].any(axis=0)
                for action in self._list_safe_actions(support, region):
                    if not has_reward[action]:
                        smaller[support] = action
            if len(smaller) == len(region):
                return smaller
            region = smaller

    def _list_open_states(self, support: Support) -> tuple[int, ...]:
        """Return the states of `support` that have not reached a target."""
        is_final = self._is_final[_get_block_states(self._blind.layout, support)]
        return () if support in self._idle_action else tuple(np.compress(~is_final, support[1]).tolist())

    def _solve_game(self) -> tuple[dict[tuple[Support, int], _Move], set[Support]]:
        """Return the first move of a shortest path to a target from each open pair, and the winning supports."""
        open_states = {support: self._list_open_states(support) for support in self._successors}
        winning = {support for support, states in open_states.items() if states or support in self._idle_action}
        while True:
            moves: dict[tuple[Support, int], _Move] = {}
            predecessors = defaultdict(list)
            for support in sorted(winning):
                offset = self._blind.layout.dynamics.blocks[support[0]].offset
                for action, state in product(self._list_safe_actions(support, winning), open_states[support]):
                    if self._can_terminate[offset + state, action]:
                        moves.setdefault((support, state), (action, -1, -1))
                    for branch, (_, next_states) in enumerate(self._list_successors((support[0], (state,)), action)):
                        for next_state in next_states:
                            pair = (self._successors[support][action][branch], next_state)
                            predecessors[pair].append(((support, state), (action, branch, next_state)))
            queue = [*moves, *(pair for pair in predecessors if pair[1] not in open_states[pair[0]])]
            for pair in queue:
                for predecessor, move in predecessors[pair]:
                    if predecessor not in moves:
                        moves[predecessor] = move
                        queue.append(predecessor)
            smaller = {support for support in winning if all((support, s) in moves for s in open_states[support])}
            if len(smaller) == len(winning):
                return moves, winning
            winning = smaller


def _list_root_supports(layout: BlockLayout) -> list[Support]:
    widths = layout.dynamics.blocks["width"][: layout.root_count]
    return [(block, tuple(range(width))) for block, width in enumerate(widths)]


def _get_block_states(layout: BlockLayout, support: Support) -> Array:
    return layout.dynamics.blocks[support[0]].offset + np.array(support[1])


def _list_successors(layout: BlockLayout, support: Support, action: int) -> list[Support]:
    """Return the support after each branch of `action`. That of an impossible branch has no states."""
    dynamics = layout.dynamics
    block, states = support
    branches = get_branches(dynamics, block, action)
    if not len(branches):
        return []
    outcomes = expand_rows(get_outcome_offsets(dynamics, block, action), np.array(states))[1]
    slots = np.unique(dynamics.slot[outcomes]) + branches[0].slot_start
    parts = np.split(dynamics.slot_state[slots], slots.searchsorted(branches["slot_start"][1:]))
    next_blocks = branches["next_block"].tolist()
    return [(other, tuple(sorted(part.tolist()))) for other, part in zip(next_blocks, parts, strict=True)]


def _append_nodes(base: BlockController, blocks: list[int], actions: list[int], edges: list[int]) -> BlockController:
    block, action, edge = (
        np.append(old, np.array(new, np.int64))
        for old, new in ((base.block, blocks), (base.action, actions), (base.edges, edges))
    )
    return BlockController(base.layout, block, action, edge, base.roots)
