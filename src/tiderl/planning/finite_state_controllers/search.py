"""Schedule the searches of several controller classes: compression, policy gradient, annealing, and branch and bound.

The scheduler is weighted fair queueing on counted work, so the sequence of candidates depends only on the seed.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tiderl._base.arrays import Array
from tiderl.core.exact.product import Product
from tiderl.planning.finite_state_controllers.class_search import ClassSearch
from tiderl.planning.finite_state_controllers.compression import ControllerCompressor
from tiderl.planning.finite_state_controllers.problem import ControllerProblem
from tiderl.planning.point_based.controller import BlockController

_SUBCLASS_WEIGHT = 0.6  # of all unrequested classes together, relative to all requested ones
# Thresholds on the logarithm of the number of deterministic controllers in a class.
_MAX_SUBCLASS_PROOF_SIZE = 40  # Below this, branch and bound also runs on an unrequested class.
_MAX_TRACTABLE_SIZE = 200  # Above this, it gets a tenth of its weight.


@dataclass
class _SearchTask:
    steps: Iterator[int]
    weight: float
    is_proof: bool = False
    virtual_time: float = 0.0


class ControllerSearch:
    """Searches the `requested` classes, ordered by period and then nodes, and with less weight some subclasses."""

    def __init__(
        self,
        product: Product,
        periods: Sequence[int],
        node_counts: Sequence[int],
        deterministic: bool,
        seed: int,
        terminal_values: Array | None = None,
    ) -> None:
        self._problem = problem = ControllerProblem.from_product(product, terminal_values=terminal_values)
        top = max(node_counts)
        divisors = sorted({d for period in periods for d in range(1, period + 1) if period % d == 0})
        sizes = sorted({*range(1, min(top, 4) + 1), top // 2 or 1, 3 * top // 4 or 1, top - 1 or 1, *node_counts})
        searches = {(d, n): ClassSearch(problem, d, n, deterministic, seed) for d in divisors for n in sizes}
        for (period, nodes), search in searches.items():
            search.superclasses = [
                other for (d, n), other in searches.items() if d % period == 0 and n >= nodes and other is not search
            ]
        self.requested = [searches[period, nodes] for period in periods for nodes in node_counts]
        subclass_weight = _SUBCLASS_WEIGHT * len(self.requested) / max(len(searches) - len(self.requested), 1)
        self._weights = {search: 1.0 if search in self.requested else subclass_weight for search in searches.values()}
        self._tasks = [_SearchTask(searches[1, 1].try_baselines(), 1.0, virtual_time=-np.inf)]  # It finishes first.
        for search, weight in self._weights.items():
            self._tasks.append(_SearchTask(search.run_gradient_restarts(), weight))
            self._tasks.append(_SearchTask(search.run_annealing_restarts(), weight * (1 if deterministic else 0.3)))
            log_size = search.choices.size * np.log(search.controller_class.shape[-1])
            if search in self.requested or log_size < _MAX_SUBCLASS_PROOF_SIZE:
                proof_weight = weight * (3 if log_size < _MAX_TRACTABLE_SIZE else 0.3)
                self._tasks.append(_SearchTask(search.prove_optimality(), proof_weight, is_proof=True))
        self._compressor: ControllerCompressor | None = None
        self.work = 0.0

    @property
    def is_done(self) -> bool:
        return all(search.is_done for search in self.requested)

    def set_compression_source(self, controller: BlockController) -> None:
        """Compress `controller` from now on, if the agent state is the latest observation."""
        if self._problem.product.memory.table is not None:
            return
        is_first = self._compressor is None
        self._compressor = ControllerCompressor.from_controller(self._problem, controller)
        self.work += 2e6 + 200 * controller.size
        if is_first:
            now = max(min(task.virtual_time for task in self._tasks), 0.0)
            for search, weight in self._weights.items():
                if search.controller_class.period == 1:
                    steps = search.run_compressions(self._get_compressor)
                    self._tasks.append(_SearchTask(steps, 3 * weight, virtual_time=now))

    def run_until(self, work_limit: float) -> None:
        """Step the task with the least virtual time until `work` reaches `work_limit`, or `is_done`."""
        while self.work < work_limit and not self.is_done:
            task = min(self._tasks, key=lambda task: task.virtual_time)
            work = next(task.steps, None)
            if work is None:
                self._tasks.remove(task)
            else:
                # A proof that has not ended early is unlikely to end at all, so its weight decays.
                slowdown = 1 + min(task.virtual_time / 3e9, 8) if task.is_proof else 1
                task.virtual_time += slowdown * work / task.weight
                self.work += work

    def _get_compressor(self) -> ControllerCompressor:
        assert self._compressor is not None
        return self._compressor
