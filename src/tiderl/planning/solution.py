"""The settings and the result that all planners share. Values are rewards here; `Plan` applies the model's sign."""

from dataclasses import dataclass, field, replace

from tiderl._base.arrays import Array
from tiderl._base.errors import require_count
from tiderl._base.progress import Progress, ignore_progress
from tiderl.core.policy.policy import Policy
from tiderl.planning.constraints import Constraint
from tiderl.planning.mdp.solver import MdpSolution
from tiderl.planning.point_based.budget import SearchBudget


@dataclass(frozen=True)
class PlanSettings:
    """The objective and the budget of a planner. The fields are the arguments of `tiderl.plan`, already parsed."""

    average: bool = False
    terminal_values: Array | None = None
    constraints: tuple[Constraint, ...] = ()
    time_limit: float | None = None
    effort: float | None = None
    seed: int = 0
    progress: Progress = ignore_progress

    def __post_init__(self) -> None:
        self.start_budget()
        require_count("seed", self.seed, 0)

    def start_budget(self) -> SearchBudget:
        return SearchBudget(self.time_limit, self.effort)

    def split_budget(self, count: int) -> list[PlanSettings]:
        """The settings of `count` searches that run in sequence, and share the budget and the progress bar."""
        time_limit = None if self.effort else self.start_budget().time_limit / count
        return [
            replace(
                self,
                time_limit=time_limit,
                effort=self.effort and self.effort / count,
                progress=lambda fraction, index=index: self.progress((index + fraction) / count),  # type: ignore[misc]
            )
            for index in range(count)
        ]


@dataclass(frozen=True, eq=False)
class Solution:
    """A policy with its exact value. See `Plan` for the fields; those that are None equal `value`."""

    policy: Policy
    value: float
    upper_bound: float
    is_proved: bool = False
    is_restricted: bool = False
    deterministic_value: float | None = None
    best_known: float | None = None
    proved_after: float | None = None
    interrupted: bool = False
    curves: dict[str, Array] = field(default_factory=dict)
    mdp_solution: MdpSolution | None = None
