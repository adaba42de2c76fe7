"""Hill climbing and simulated annealing over deterministic controllers, with every candidate evaluated exactly."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tiderl._base.arrays import INDEX, Array
from tiderl._jit.decorators import helper, kernel
from tiderl._linalg import linear
from tiderl._linalg.sparse import Sparse, compute_dot
from tiderl.planning.finite_state_controllers.controller_class import ControllerClass
from tiderl.planning.finite_state_controllers.policy_gradient import ExactGradientRun
from tiderl.planning.finite_state_controllers.problem import ProductMdp

_MAX_WORK_PER_CALL = 2e7
_OTHER_CHOICE_LOGIT = -12.0


class _ChainWorkspace(NamedTuple):
    """A *key* is (next phase, next node, row of the MDP). The reachable keys are the vertices of `chain`."""

    key_vertex: Array  # [key]: 1 + its vertex, and 0 between uses
    key_value: Array  # [key]: its last value, as an initial guess
    vertex_key: Array
    entry_end: Array  # [vertex]: 1 + the index of its latest entry in `chain`
    reward: Array  # [vertex]
    start: Array  # [vertex]
    values: Array  # [vertex]
    chain: Sparse


class LocalSearch:
    """Evaluates and improves the deterministic controllers of one class."""

    def __init__(self, controller_class: ControllerClass) -> None:
        self._controller_class = controller_class
        self._product_mdp = controller_class.problem.product_mdp
        self._reward_scale = controller_class.problem.reward_scale
        layer_count = controller_class.period * controller_class.nodes
        key_count = layer_count * self._product_mdp.mdp.reward.size
        entry_count = layer_count * len(self._product_mdp.mdp.target)
        self._workspace = _ChainWorkspace(
            key_vertex=np.zeros(key_count, INDEX),
            key_value=np.zeros(key_count),
            vertex_key=np.empty(key_count, np.int64),
            entry_end=np.empty(key_count, INDEX),
            reward=np.empty(key_count),
            start=np.empty(key_count),
            values=np.empty(key_count),
            chain=Sparse(np.zeros(key_count + 1, INDEX), np.empty(entry_count, INDEX), np.empty(entry_count)),
        )

    def compute_value(self, choices: Array) -> float:
        """Return the exact value, or −∞ if the controller can take an unavailable action."""
        no_changes = (np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0))
        tolerance = 1e-14 * self._reward_scale  # A controller of value 0 would never meet a tolerance of 0.
        return _apply_changes(self._product_mdp, choices, choices, -np.inf, *no_changes, self._workspace, tolerance)[1]

    def run_hill_climbing(self, choices: Array) -> Iterator[int]:
        """Change single cells of `choices` in place, by decreasing first-order gain, until none improves the value."""
        controller_class = self._controller_class
        min_gain = 1e-9 * self._reward_scale
        max_changes = 20 + int(3e6 / controller_class.sweep_work)
        value = self.compute_value(choices)
        run = ExactGradientRun(controller_class, np.zeros(controller_class.shape))
        other_logits = np.where(controller_class.choice_mask, _OTHER_CHOICE_LOGIT, -np.inf)
        while value > -np.inf:
            run.logits = np.where(controller_class.to_one_hot(choices) > 0, 0.0, other_logits)
            yield run.evaluate_logits(1e-2)
            gains = run.advantage * run.cell_occupancy[..., None]
            gains[(run.logits != _OTHER_CHOICE_LOGIT) | (run.cell_occupancy < 1e-9)[..., None]] = -np.inf
            order = np.argsort(-gains, axis=None)[: min((gains > -np.inf).sum(), max_changes)]
            cells, proposals = np.divmod(order, controller_class.shape[-1])
            yield from self._try_changes(choices, cells, proposals, np.full(len(order), -min_gain))
            previous_value = value
            value = self.compute_value(choices)
            if value <= previous_value + min_gain:
                return

    def run_annealing(
        self, choices: Array, temperature: float, length: int, random: np.random.Generator
    ) -> Iterator[int]:
        """Simulated annealing on `choices`, in place. It also accepts ties, which lets unused nodes become useful."""
        _, _, agent_state_count, choice_count = self._controller_class.shape
        cells = random.integers(choices.size, size=length)
        proposals = random.integers(choice_count, size=length)
        is_allowed = self._controller_class.choice_mask[cells % agent_state_count, proposals]
        max_losses = temperature * np.linspace(1, 0, length) ** 2 * random.exponential(size=length)
        max_losses += 1e-9 * self._reward_scale
        yield from self._try_changes(choices, cells[is_allowed], proposals[is_allowed], max_losses[is_allowed])

    def _try_changes(self, choices: Array, cells: Array, proposals: Array, max_losses: Array) -> Iterator[int]:
        """Run `_apply_changes` in chunks. `choices` holds the best controller so far."""
        current = choices.copy()
        index = 0
        best_value = -np.inf
        while index < len(cells):
            changes = (cells[index:], proposals[index:], max_losses[index:])
            count, best_value, work = _apply_changes(
                self._product_mdp, current, choices, best_value, *changes, self._workspace, 1e-10 * self._reward_scale
            )
            index += count
            yield work + 30_000


@helper
def _build_chain(product_mdp: ProductMdp, choices: Array, is_reachable: Array, workspace: _ChainWorkspace) -> int:
    """Build the controller's reachable chain in `workspace`, and set `is_reachable[cell]`. Returns the vertex count."""
    mdp, group, agent_state, start, _ = product_mdp
    key_vertex, key_value, vertex_key, entry_end, reward, vertex_start, values, chain = workspace
    period, nodes, _ = choices.shape
    action_count = mdp.reward.shape[1]
    row_count = mdp.reward.size
    is_reachable[:] = False
    vertex_count = entry_count = 0
    vertex = -1  # The start distribution is expanded first, as if it were a vertex.
    while vertex < vertex_count:
        layer, row = divmod(vertex_key[vertex], row_count) if vertex >= 0 else (0, 0)
        phase, node = divmod(layer, nodes)
        next_layer = (phase + 1) % period * nodes
        first, end = (mdp.offsets[row], mdp.offsets[row + 1]) if vertex >= 0 else (INDEX(0), INDEX(len(start)))
        for k in range(first, end):
            x, weight = (mdp.target[k], mdp.weight[k]) if vertex >= 0 else (INDEX(k), start[k])
            if weight > 0:
                is_reachable[phase, node, agent_state[x]] = True
                action, next_node = divmod(INDEX(choices[phase, node, agent_state[x]]), INDEX(nodes))
                key = np.uint64((next_layer + next_node) * row_count + group[x] * action_count + action)
                if key_vertex[key] == 0:
                    vertex_key[vertex_count] = key
                    reward[vertex_count] = mdp.reward[group[x], action]
                    values[vertex_count] = key_value[key]
                    key_vertex[key] = vertex_count + 1
                    vertex_start[vertex_count] = 0.0
                    entry_end[vertex_count] = 0
                    vertex_count += 1
                target = INDEX(key_vertex[key] - 1)
                if vertex < 0:
                    vertex_start[target] += weight
                elif entry_end[target] > chain.offsets[vertex]:
                    chain.weight[entry_end[target] - 1] += weight
                else:
                    chain.target[entry_count] = target
                    chain.weight[entry_count] = weight
                    entry_count += 1
                    entry_end[target] = entry_count
        vertex += 1
        chain.offsets[vertex] = entry_count
    return vertex_count


@kernel
def _apply_changes(
    product_mdp: ProductMdp,
    current: Array,
    best_choices: Array,
    best_value: float,
    cells: Array,
    proposals: Array,
    max_losses: Array,
    workspace: _ChainWorkspace,
    tolerance: float,
) -> tuple[int, float, int]:
    """Set `current.flat[cells[i]] = proposals[i]` in turn, and undo each change that loses more than `max_losses[i]`.

    A feasible controller that beats `best_value` is copied to `best_choices`. Infeasible ones may be passed through.
    Returns the number of changes tried, the best value and the work done.
    """
    key_vertex, key_value, vertex_key, _, reward, start, values, chain = workspace
    flat_current = current.ravel()
    flat_best = best_choices.ravel()
    is_reachable = np.empty(current.shape, np.bool_)
    new_is_reachable = np.empty(current.shape, np.bool_)
    is_unavailable = product_mdp.is_unavailable.ravel()
    value = -np.inf
    work = 0
    old_choice = 0
    for i in range(-1, len(cells)):  # Iteration −1 evaluates the unchanged controller.
        if i >= 0:
            old_choice = flat_current[cells[i]]
            flat_current[cells[i]] = proposals[i]
            if old_choice == proposals[i] or not is_reachable.ravel()[cells[i]]:
                continue
        count = _build_chain(product_mdp, current, new_is_reachable, workspace)
        matrix = Sparse(chain.offsets[: count + 1], chain.target, chain.weight)
        is_solved = linear.solve_fast_mixing(matrix, reward[:count], values[:count], tolerance)
        is_solved = is_solved or linear.solve_slow_mixing(matrix, reward[:count], values[:count], tolerance)
        is_feasible = True
        for j in range(count):
            is_feasible = is_feasible and not is_unavailable[vertex_key[j] % len(is_unavailable)]
            key_vertex[vertex_key[j]] = 0
            key_value[vertex_key[j]] = values[j]
        new_value = compute_dot(start[:count], values[:count]) if is_solved else -np.inf
        work += 1000 + 60 * (chain.offsets[count] + 4 * count) + is_reachable.size
        if i < 0 or new_value >= value - max_losses[i]:
            value = new_value
            is_reachable, new_is_reachable = new_is_reachable, is_reachable
        else:
            flat_current[cells[i]] = old_choice
        if is_feasible and new_value == value and value > best_value:
            best_value = value
            for cell in range(len(flat_current)):
                flat_best[cell] = flat_current[cell]
        if i >= 0 and work > _MAX_WORK_PER_CALL:
            return i + 1, best_value, work
    return len(cells), best_value, work
