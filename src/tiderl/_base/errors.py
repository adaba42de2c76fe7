"""The library's two exceptions, message formatting, and argument validation."""

import math
import traceback
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from numbers import Integral, Real
from pathlib import Path

lazy import rapidfuzz


class InputError(ValueError):
    """Invalid input. The message names the location and the cause."""


class ConvergenceError(RuntimeError):
    """A solver did not reach its tolerance. The message suggests a remedy."""


def quote_name(name: object) -> str:
    """Quote a user's text for a one-line message, truncated to 80 printable characters."""
    text = "".join(letter if letter.isprintable() else "?" for letter in str(name)[:81])
    return f'"{text[:77]}..."' if len(text) > 80 else f'"{text}"'


def format_names(names: Collection[object], max_count: int = 8) -> str:
    """Quote the first `max_count` names, and count the rest."""
    shown = ", ".join(quote_name(name) for name in islice(names, max_count))
    return shown if len(names) <= max_count else f"{shown} and {len(names) - max_count:,} more"


def describe_unknown_name(kind: str, name: object, known: Iterable[str]) -> str:
    """Return the message for a `name` that is not in `known`, with the most similar known name."""
    choices = list(known)
    match = rapidfuzz.process.extractOne(
        str(name)[:200], choices[:10_000], scorer=rapidfuzz.fuzz.ratio, processor=str.lower, score_cutoff=60
    )
    if match:
        return f"there is no {kind} {quote_name(name)}. Did you mean {quote_name(match[0])}?"
    return f"there is no {kind} {quote_name(name)}." + (f" Choose from {format_names(choices, 14)}." if choices else "")


def _raise_if_interrupted(error: BaseException | None) -> None:
    """Numba wraps a KeyboardInterrupt in a SystemError if it arrives while a kernel returns an array."""
    while isinstance(error, SystemError):
        error = error.__cause__ or error.__context__
    if isinstance(error, KeyboardInterrupt | SystemExit):
        raise error from None


@contextmanager
def unwrap_interrupts() -> Iterator[None]:
    """Re-raise a KeyboardInterrupt that Numba has wrapped. Also works as a decorator."""
    try:
        yield
    except SystemError as error:
        _raise_if_interrupted(error)
        raise


def describe_failure(error: Exception) -> str:
    """Format an exception as one line, with its innermost location in the user's code. Re-raise interrupts."""
    _raise_if_interrupted(error)
    if isinstance(error, InputError):
        return str(error)
    package = Path(__file__).parents[1]
    frames = [(Path(frame.filename), frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    user_frames = [
        (path, line) for path, line in frames if package not in path.parents and "site-packages" not in path.parts
    ]
    return f"{type(error).__name__}: {error}" + (
        f" ({user_frames[-1][0].name}, line {user_frames[-1][1]})" if user_frames else ""
    )


def require_choice(kind: str, name: object, known: Collection[str]) -> None:
    if not isinstance(name, str) or name not in known:
        raise InputError(describe_unknown_name(kind, name, known))


def require_count(name: str, value: object, minimum: int = 1, maximum: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
    if int(value) > maximum:
        raise InputError(f"{name} is {int(value):,}, above the limit of {maximum:,.0f}.")


def require_number(name: str, value: object, low: float = 0, high: float = math.inf, *, above: bool = False) -> None:
    """Check for a finite number from `low` (excluded if `above`) to `high`."""
    number = float(value) if isinstance(value, (float, Real)) and not isinstance(value, bool) else math.nan
    if not (math.isfinite(number) and low <= number <= high) or (above and number == low):
        requirement = f"above {low:g}" if above else f"of at least {low:g}"
        requirement += f" and at most {high:g}" if high < math.inf else ""
        raise InputError(f"{name} must be a number {requirement}, not {value}.")


def require_discounted(discount: float, job: str) -> None:
    if discount == 1:
        raise InputError(f"{job} needs a discount below 1. Give one with --discount, or model.replace(discount=...).")
