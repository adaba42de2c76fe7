"""The search methods for one class of controllers. Each is a generator that yields the work of its steps."""

from collections.abc import Callable, Iterator

import numpy as np

from tiderl._base.arrays import Array
from tiderl._jit.random_streams import create_generator
from tiderl.planning.finite_state_controllers.branch_and_bound import run_branch_and_bound
from tiderl.planning.finite_state_controllers.compression import ControllerCompressor
from tiderl.planning.finite_state_controllers.controller_class import ControllerClass
from tiderl.planning.finite_state_controllers.local_search import LocalSearch
from tiderl.planning.finite_state_controllers.policy_gradient import ExactGradientRun
from tiderl.planning.finite_state_controllers.problem import ControllerProblem

_MAX_STALLED_RUNS = 40  # gradient runs without an improvement, after which a proved class is done
_COMPRESSIONS_PER_RUN = 8
_SUBMIT_INTERVAL = 40  # gradient steps, so that a long run is not lost when the time limit expires
_BOUND_TOLERANCE = 2e-7  # slightly above the smallest relative gap of the point-based search


class ClassSearch:
    """The incumbents of one class. Each improvement is also passed to the `superclasses`, which contain this class.

    Attributes:
        choices: The best deterministic controller.
        deterministic_value: Its value. Values are −∞ until a feasible controller is found.
        best: The value and the probabilities of the best controller, deterministic or not.
        is_proved: Whether no deterministic controller of the class beats `choices`.
    """

    def __init__(self, problem: ControllerProblem, period: int, nodes: int, deterministic: bool, seed: int) -> None:
        self.problem = problem
        self.controller_class = ControllerClass(problem, period, nodes)
        self.superclasses: list[ClassSearch] = []
        self._deterministic = deterministic
        self._random = create_generator(seed, period, nodes)
        self._local_search = LocalSearch(self.controller_class)
        self._stalled_runs = 0
        self.choices = self.controller_class.broadcast_choices(problem.myopic_actions * nodes)
        self.deterministic_value = self._local_search.compute_value(self.choices)
        self.best = (self.deterministic_value, self.controller_class.to_one_hot(self.choices))
        self.is_proved = False

    @property
    def is_done(self) -> bool:
        return self.is_proved and (self._deterministic or self._stalled_runs >= _MAX_STALLED_RUNS)

    def apply_upper_bound(self, bound: float) -> None:
        """End the search if the incumbent attains `bound`, a bound on all policies."""
        if self.deterministic_value >= bound - _BOUND_TOLERANCE * max(abs(bound), self.problem.reward_scale):
            self.is_proved = True
            self._stalled_runs = _MAX_STALLED_RUNS

    def try_baselines(self) -> Iterator[int]:
        """Try the QMDP actions, and each constant choice. On a large model, there may be time for nothing else."""
        controller_class = self.controller_class
        self._submit_choices(controller_class.broadcast_choices(self.problem.qmdp_actions * controller_class.nodes))
        for choice, mask in enumerate(controller_class.choice_mask.T):
            yield 10 * controller_class.sweep_work
            self._submit_choices(np.where(mask, choice, self.choices))

    def run_compressions(self, get_compressor: Callable[[], ControllerCompressor]) -> Iterator[int]:
        """Repeatedly compress the best unrestricted controller several times, and refine the best result."""
        controller_class = self.controller_class
        while not self.is_done:
            candidates = []
            for _ in range(_COMPRESSIONS_PER_RUN):
                table, work = get_compressor().compress_controller(controller_class.nodes, self._random)
                choices = controller_class.broadcast_choices(table)
                candidates.append((self._submit_choices(choices), choices))
                yield work + 60 * controller_class.sweep_work
            controller = controller_class.to_one_hot(max(candidates, key=lambda candidate: candidate[0])[1])
            smoothing = float(self._random.choice([0.01, 0.1]))
            yield from self._refine_run(ExactGradientRun.from_controller(controller_class, controller, smoothing))

    def run_gradient_restarts(self) -> Iterator[int]:
        while not self.is_done:
            run = self._create_gradient_run()
            yield from run.anneal_entropy(self._random.uniform(0, 0.6), int(self._random.choice([10, 30, 100])))
            yield from self._refine_run(run)

    def run_annealing_restarts(self) -> Iterator[int]:
        """Repeat simulated annealing from the incumbent, a perturbation of it, or a random controller."""
        random = self._random
        shape = self.controller_class.shape
        scale = self.problem.reward_scale
        while not self.is_proved:
            choices = self.choices.copy()
            if random.random() < 0.5:
                random_choices = (random.random(shape) * self.controller_class.choice_mask).argmax(axis=-1)
                choices = np.where(random.random(choices.shape) < random.choice([0.15, 1.0]), random_choices, choices)
            magnitude = abs(self.deterministic_value) if self.deterministic_value > -np.inf else scale
            temperature = max(magnitude, 1e-3 * scale) * 10 ** random.uniform(-3, 0)
            length = min(int(choices.size * shape[-1] * random.choice([2, 10, 40])), 10**6)
            steps = self._local_search.run_annealing(choices, temperature, length, random)
            yield from self._submit_after_steps(steps, choices)

    def prove_optimality(self) -> Iterator[int]:
        yield from run_branch_and_bound(self.controller_class, lambda: self.deterministic_value, self._submit_choices)
        self.is_proved = True

    def _submit_choices(self, choices: Array) -> float:
        """Evaluate a deterministic controller, and update the incumbents. Returns its value."""
        value = self._local_search.compute_value(choices)
        if value > self.deterministic_value:
            controller = self.controller_class.to_one_hot(choices)
            for search in (self, *self.superclasses):
                if value > search.deterministic_value:
                    embedded = search.controller_class.embed_controller(self.controller_class, controller)
                    search.choices = embedded.argmax(axis=-1)
                    search.deterministic_value = value
            self._update_best(value, controller, is_deterministic=True)
        return value

    def _submit_stochastic(self, controller: Array) -> None:
        """Zero the probabilities that only the logit floor keeps positive, unless that lowers the value."""
        for cutoff in (1e-3, 1e-5, 0.0):
            pruned = controller * (controller > cutoff * controller.max(axis=-1, keepdims=True))
            pruned /= pruned.sum(axis=-1, keepdims=True)
            value = self.problem.compute_value(self.controller_class.to_policy(pruned))
            self._update_best(value, pruned, is_deterministic=False)
            if value >= self.best[0] or value == -np.inf:
                return

    def _update_best(self, value: float, controller: Array, is_deterministic: bool) -> None:
        margin = 1e-9 * self.problem.reward_scale * (-1 if is_deterministic else 1)  # Deterministic ones win ties.
        for search in (self, *self.superclasses):
            if value > search.best[0] + margin:
                if value > search.best[0] + 1e-4 * abs(value):
                    search._stalled_runs = 0
                search.best = (value, search.controller_class.embed_controller(self.controller_class, controller))

    def _refine_run(self, run: ExactGradientRun) -> Iterator[int]:
        """Run gradient ascent, then round the result and improve that by hill climbing."""
        yield from self._continue_run(run, 60)
        if run.value > self.best[0] - 0.02 * abs(self.best[0]):
            yield from self._continue_run(run, 300)
        self._stalled_runs += 1
        yield from self._submit_run(run)
        choices = run.controller.argmax(axis=-1)
        is_close = self._submit_choices(choices) > self.deterministic_value - 0.05 * abs(self.deterministic_value)
        if not self.is_proved and (self._deterministic or is_close):
            yield from self._submit_after_steps(self._local_search.run_hill_climbing(choices), choices)

    def _continue_run(self, run: ExactGradientRun, max_steps: int) -> Iterator[int]:
        for step, work in enumerate(run.maximize_value(max_steps), 1):
            yield work
            if step % _SUBMIT_INTERVAL == 0:
                yield from self._submit_run(run)

    def _submit_run(self, run: ExactGradientRun) -> Iterator[int]:
        if run.value > self.best[0]:
            self._submit_choices(run.controller.argmax(axis=-1))
            if not self._deterministic:
                self._submit_stochastic(run.controller)
            yield (60 if self._deterministic else 300) * self.controller_class.sweep_work

    def _submit_after_steps(self, steps: Iterator[int], choices: Array) -> Iterator[int]:
        """Submit `choices` after each of the `steps`, which update it in place."""
        for work in steps:
            self._submit_choices(choices)
            yield work
            if self.is_proved:
                return

    def _create_gradient_run(self) -> ExactGradientRun:
        """Start from random logits, or from the perturbed incumbent with a rarely used node cloned from a busy one."""
        controller_class = self.controller_class
        random = self._random
        noise = random.normal(0, random.choice([0.3, 1.0, 2.0]), controller_class.shape)
        if random.random() < 0.4:
            return ExactGradientRun(controller_class, noise)
        controller = self.best[1].copy()
        if controller_class.nodes > 1:
            probe = ExactGradientRun.from_controller(controller_class, controller, 1e-9)
            probe.evaluate_logits(1e-1)
            occupancy = probe.cell_occupancy.sum(axis=(0, 2))
            clone = int(np.argmin(occupancy[1:] * random.exponential(size=len(occupancy) - 1))) + 1
            occupancy[clone] = 0
            source = random.choice(len(occupancy), p=occupancy / occupancy.sum())
            view = controller_class.split_choices(controller)
            view[:, clone] = view[:, source]
            view[..., clone] = view[..., source] = (view[..., clone] + view[..., source]) / 2
        run = ExactGradientRun.from_controller(controller_class, controller, float(random.choice([0.03, 0.2, 1.0])))
        run.logits += 0.5 * noise
        return run
