"""Interleave the controller search with the point-based search, which initialises it and bounds the optimum."""

from collections.abc import Sequence

import numpy as np

from tiderl._base import limits
from tiderl._base.arrays import Array
from tiderl._base.errors import InputError
from tiderl.core.exact.product import Product
from tiderl.core.model.model import Model
from tiderl.core.policy.memory import Memory
from tiderl.core.policy.policy import TablePolicy
from tiderl.planning.finite_state_controllers.class_search import ClassSearch
from tiderl.planning.finite_state_controllers.search import ControllerSearch
from tiderl.planning.point_based.budget import WORK_PER_SECOND
from tiderl.planning.point_based.horizon import create_search, evaluate_as_reward, to_discounted_model
from tiderl.planning.point_based.search import is_ill_conditioned

_EQUAL_SPLIT_WORK = 0.5 * WORK_PER_SECOND  # Up to this work, both searches get about the same.
_BELIEF_WORK_RATIO = 0.15  # of the point-based search's work to the controller search's, after that
_MAX_FINAL_BELIEF_WORK = 2 * WORK_PER_SECOND  # Up to this, the point-based search continues after the other is done.
_STEP_WORK = 3e6
_MAX_UNROLLED_SIZE = 3e6  # outcomes × horizon × period × nodes


class JointSearch:
    """Call `run_step` until `is_done` or out of time, then `get_result` for each of `controller_search.requested`.

    Attributes:
        is_exact: Whether controllers are searched by the model's criterion. At discount 1 without a horizon, and with a
            very long horizon, they are searched with a discount instead. The reported values still use the model's
            criterion, but optimality is not proved.
    """

    def __init__(
        self,
        model: Model,
        memory: Memory,
        periods: Sequence[int],
        node_counts: Sequence[int],
        deterministic: bool,
        seed: int,
        terminal_values: Array | None,
    ) -> None:
        self._model = model
        self._terminal_values = terminal_values
        product = Product.from_model(model, memory)
        outcome_count = len(product.table.target)
        row_count = len(model.actions) * len(product.state)
        size = sum(periods) * sum(nodes * (outcome_count + row_count * nodes) for nodes in node_counts)
        remedy = "Use fewer nodes or a shorter period."
        limits.require_within("transitions in the controllers' chains", size, 2 * limits.ENTRIES, remedy)
        unrolled_size = (model.horizon or np.inf) * outcome_count * max(periods) * max(node_counts)
        self.is_exact = model.criterion.is_infinite_discounted or unrolled_size <= _MAX_UNROLLED_SIZE
        if not self.is_exact:
            product = Product.from_model(to_discounted_model(model), memory)
        self.controller_search = ControllerSearch(
            product, periods, node_counts, deterministic, seed, terminal_values if self.is_exact else None
        )
        self.belief_search = create_search(model, seed, terminal_values)
        self._source_value = -np.inf  # of the controller that is being compressed
        self._source_work = 0.0  # when it was set

    @property
    def work(self) -> float:
        return self.belief_search.work + self.controller_search.work

    @property
    def is_done(self) -> bool:
        beliefs = self.belief_search
        return self.controller_search.is_done and (beliefs.is_done or beliefs.work > _MAX_FINAL_BELIEF_WORK)

    @property
    def pending_work(self) -> float:
        """An estimate of the work of `get_result` for all requested classes."""
        sweeps = 0 if self.is_exact else 2 * (self._model.horizon or 300)
        return sweeps * sum(search.controller_class.sweep_work for search in self.controller_search.requested)

    def run_step(self) -> None:
        beliefs = self.belief_search
        controllers = self.controller_search
        belief_quota = min(controllers.work, _EQUAL_SPLIT_WORK) + _BELIEF_WORK_RATIO * controllers.work
        best = beliefs.best_stationary
        if not beliefs.is_done and (controllers.is_done or beliefs.work < belief_quota):
            beliefs.run_step()
        elif best and best.value > self._source_value + beliefs.tolerance and controllers.work >= 4 * self._source_work:
            controllers.set_compression_source(best.controller)
            self._source_value = best.value
            self._source_work = controllers.work
        else:
            controllers.run_until(controllers.work + _STEP_WORK)
        for search in controllers.requested if self.is_exact else ():
            search.apply_upper_bound(beliefs.upper_bound)

    def get_result(self, search: ClassSearch) -> tuple[TablePolicy, float, float]:
        """Return a class's best policy, its value, and the value of its best deterministic policy, as rewards."""
        controller_class = search.controller_class
        size = f"period {controller_class.period} and {controller_class.nodes} node{'s' * (controller_class.nodes > 1)}"
        value, controller = search.best  # One read, so they are consistent even while a step is running.
        if value == -np.inf:
            raise InputError(
                f"no controller with {size} {'exists' if search.is_proved else 'was found'} that avoids the "
                "unavailable actions, since states with the same observation have no action in common. Use a longer "
                "period, more nodes or more memory."
            )
        policy = controller_class.to_policy(controller)
        if self.is_exact and not is_ill_conditioned(self._model):
            return policy, value, min(search.deterministic_value, value)
        deterministic_policy = controller_class.to_policy(controller_class.to_one_hot(search.choices))
        value, deterministic_value = (
            evaluate_as_reward(self._model, p, self._terminal_values) for p in (policy, deterministic_policy)
        )
        if max(value, deterministic_value) == -np.inf:
            raise InputError(
                f"at discount 1 no controller with {size} was found whose rewards are sure to end. Use more nodes, a "
                "horizon, or a discount below 1."
            )
        if value > deterministic_value:
            return policy, value, deterministic_value
        return deterministic_policy, deterministic_value, deterministic_value
