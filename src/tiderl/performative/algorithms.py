"""The registry that turns names and keyword arguments into a schedule and a solver.

To add an algorithm, write a frozen dataclass whose fields are its settings, and register it here.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from tiderl._base.errors import InputError, describe_failure, format_names, require_choice
from tiderl.core.learner import Schedule, Solver
from tiderl.performative.schedules import DRR, MDRR, RR, Pooled, Published
from tiderl.performative.solvers.anticipating import Anticipating
from tiderl.performative.solvers.cautious import Cautious
from tiderl.performative.solvers.ftrl import FTRL
from tiderl.performative.solvers.own import CustomLearnerSolver, Learner
from tiderl.performative.solvers.regularized import GradientAscent, Newton

SCHEDULES: dict[str, type[Schedule]] = {
    "pooled": Pooled,
    "rr": RR,
    "drr": DRR,
    "mdrr": MDRR,
}
SOLVERS: dict[str, type[Solver]] = {
    "newton": Newton,
    "cautious": Cautious,
    "ftrl": FTRL,
    "rga": GradientAscent,
    "anticipating": Anticipating,
}
CUSTOM_NAME = "own"  # The name of a user's object in stored settings.

ScheduleLike = str | Schedule | type[Schedule]
SolverLike = str | Solver | Learner | type[Solver] | type[Learner]


class Algorithms(NamedTuple):
    """A schedule, a solver, and the keyword arguments that rebuild them, including the defaults."""

    schedule: Schedule
    solver: Solver
    settings: dict[str, Any]


def build_algorithms(
    method: ScheduleLike,
    solver: SolverLike,
    given: Mapping[str, Any],
    *,
    sampled: bool = True,
    stored: bool = False,
    solvers: Mapping[str, type[Solver]] = SOLVERS,
) -> Algorithms:
    """Build the schedule and the solver, and pass each the settings that match its fields.

    Args:
        method: A name, an object, or a class.
        solver: Likewise. A `Learner` is wrapped.
        given: The settings. None means unset.
        sampled: False if the model is known.
        stored: Whether the settings come from a file. Inapplicable ones are then ignored instead of raising.
        solvers: The registry of solvers.

    >>> build_algorithms("mdrr", "newton", {"delay": 5}).schedule
    MDRR(delay=5, growth=1.1)
    >>> build_algorithms("drr", "newton", {"growth": 2})  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    tiderl._base.errors.InputError: growth does not apply to method "drr" with solver "newton". ...
    """
    given = {name: value for name, value in given.items() if value is not None}
    schedule, settings = _build_algorithm("method", method, SCHEDULES, given)
    if not isinstance(schedule, Schedule):
        raise InputError(f"a schedule needs the methods due and weights, which {type(schedule).__name__} lacks.")
    algorithm, solver_settings = _build_algorithm("solver", solver, solvers, given)
    settings |= solver_settings
    if not isinstance(algorithm, Solver):
        if not isinstance(algorithm, Learner):
            raise InputError(f"a learner needs the method improve, which {type(algorithm).__name__} lacks.")
        if "exploration" in solver_settings:  # The learner implements its own exploration.
            algorithm = CustomLearnerSolver(learner=algorithm, exploration=0.0)
        else:
            settings["exploration"] = given.get("exploration")
            algorithm = CustomLearnerSolver(learner=algorithm, exploration=settings["exploration"])
    if isinstance(algorithm, Newton) and not (sampled and isinstance(schedule, Published)):
        settings.pop("overlap", None)
        if "overlap" in given and not stored:
            raise InputError('overlap applies only to samples under method "rr", "drr" or "mdrr".')
    for name in given:
        if name not in settings and not stored:
            raise InputError(_describe_inapplicable(name, settings, {**SCHEDULES, **solvers}))
    return Algorithms(schedule, algorithm, settings)


def _build_algorithm(
    kind: str, choice: Any, registry: Mapping[str, type], given: Mapping[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """Return the schedule or solver, and its name and settings. An instance accepts no settings."""
    name = CUSTOM_NAME
    if isinstance(choice, str):
        require_choice(kind, choice, registry)
        name = choice
        choice = registry[name]
    if not isinstance(choice, type):
        names = [name for name, registered in registry.items() if type(choice) is registered]
        stored_settings = {field: getattr(choice, field) for field in _list_fields(type(choice))} if names else {}
        for field in _list_fields(type(choice)):
            if field in given:
                raise InputError(f"{field} does not apply, since the {kind} is an object that holds its own.")
        return choice, {kind: names[0] if names else CUSTOM_NAME, **stored_settings}
    fields = _list_fields(choice)
    try:
        algorithm = choice(**{field: given[field] for field in fields if field in given})
    except Exception as error:
        raise InputError(describe_failure(error)) from error
    return algorithm, {kind: name} | {
        field: getattr(algorithm, field) for field in fields if name != CUSTOM_NAME or field in given
    }


def _list_fields(algorithm_class: type) -> list[str]:
    return (
        [field.name for field in dataclasses.fields(algorithm_class)]
        if dataclasses.is_dataclass(algorithm_class)
        else []
    )


def _describe_inapplicable(name: str, settings: Mapping[str, Any], registry: Mapping[str, type]) -> str:
    supported_by = [label for label, algorithm_class in registry.items() if name in _list_fields(algorithm_class)]
    hint = f" It is a setting of {format_names(supported_by)}." if supported_by else ""
    return f'{name} does not apply to method "{settings["method"]}" with solver "{settings["solver"]}".{hint}'
