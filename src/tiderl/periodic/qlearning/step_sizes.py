"""PASQL's step-size schedules."""

from typing import NamedTuple

from tiderl._base.errors import InputError, quote_name, require_choice, require_number

_DEFAULTS = {"visits": (), "polynomial": (0.7,), "exponential": (0.1, 1e-4), "constant": (0.01,)}


class StepSizeSchedule(NamedTuple):
    """After n visits: `horizon / (horizon + n)`, or else `(n + 1)^−power`, or else `initial · decay^step`."""

    horizon: float = 0.0
    power: float | None = None
    initial: float = 0.0
    decay: float = 1.0


def parse_step_size(schedule: str | float, discount: float, steps: int) -> StepSizeSchedule:
    """Parse "visits", "polynomial[:POWER]", "exponential[:FIRST:LAST]", "constant[:SIZE]" or a number."""
    name, *parts = str(schedule).lower().split(":")
    if name[:1].isdigit() or name.startswith("."):
        parts = [name, *parts]
        name = "constant"
    require_choice("step size", name, _DEFAULTS)
    try:
        numbers = [float(part) for part in parts] or list(_DEFAULTS[name])
    except ValueError:
        numbers = [0.0] * 3
    if len(numbers) != len(_DEFAULTS[name]):
        example = ":".join([name, *map(str, _DEFAULTS[name])])
        raise InputError(f'cannot read the step size {quote_name(schedule)}. Write it as "{example}".')
    for number in numbers:
        require_number(f"each number in the step size {quote_name(schedule)}", number, 0, 1, above=True)
    if name == "visits":
        return StepSizeSchedule(horizon=1 / (1 - discount))
    if name == "polynomial":
        return StepSizeSchedule(power=numbers[0])
    return StepSizeSchedule(initial=numbers[0], decay=(numbers[-1] / numbers[0]) ** (1 / steps))
