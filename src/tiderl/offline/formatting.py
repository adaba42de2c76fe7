"""Format estimates, intervals and labels for reports."""

import math
import textwrap
from collections.abc import Iterable, Iterator

from tiderl.core.model.spaces import parse_name

_LINE_WIDTH = 110

Interval = tuple[float, float]


def format_label(name: str) -> str:
    """Format a state or an action of several columns without its brackets and quotes.

    >>> format_label('["basic", 3]')
    'basic, 3'
    """
    value = parse_name(name)
    return ", ".join(map(str, value)) if isinstance(value, tuple) else name


def format_number(number: float, interval: Interval, sign: str = "") -> str:
    """Round `number` to the second significant digit of the width of `interval`.

    >>> format_number(104.4721, (101.2, 107.7)), format_number(0.88, (0.88, 0.88)), format_number(-0.001, (-3, 3), "+")
    ('104.5', '0.88', '+0.0')
    """
    width = interval[1] - interval[0]
    if not 1e-5 * abs(number) < width < math.inf:
        return f"{number:{sign}z.6g}"
    if not 1e-6 < width < 1e12:
        return f"{number:{sign}z.3g}"
    return f"{number:{sign}z,.{max(0, 1 - math.floor(math.log10(width)))}f}"


def format_interval(interval: Interval, sign: str = "") -> str:
    """Format both ends of `interval`."""
    return " to ".join(format_number(end, interval, sign) for end in interval)


def format_estimate(number: float, interval: Interval, sign: str = "") -> str:
    """Format `number` with its `interval`.

    >>> format_estimate(2.31, (0.42, 4.2), "+")
    '+2.3 (+0.4 to +4.2)'
    """
    return f"{format_number(number, interval, sign)} ({format_interval(interval, sign)})"


def format_relative_lift(lift: float, interval: Interval, baseline: float) -> str | None:
    """Format `lift` as a percentage of `baseline`. Return None if `baseline` is small against `interval`."""
    if not abs(baseline) > max(map(abs, interval)) / 2:
        return None
    mean, low, high = (f"{part / abs(baseline):+z.1%}" for part in (lift, *interval))
    return f"{mean} ({low} to {high})"


def format_lift_and_value(
    lift: float, lift_interval: Interval, value: float, value_interval: Interval, baseline: float, costs: bool
) -> Iterator[str]:
    """Yield one line for the lift and one for the value."""
    fraction = format_relative_lift(lift, lift_interval, baseline)
    percent_text = "" if fraction is None else f", or {fraction}"
    lift_name, value_name = ("Saving", "Cost") if costs else ("Lift", "Value")
    yield f"  {lift_name:7}{format_estimate(lift, lift_interval, '+')}{percent_text}, with 95% intervals"
    comparison = f"against the baseline's {format_number(baseline, value_interval)}"
    yield f"  {value_name:7}{format_estimate(value, value_interval)} an episode, {comparison}"


def format_paragraphs(*groups: Iterable[str]) -> str:
    """Join `groups` of lines with blank lines. Lines are wrapped unless they are indented."""
    texts = (
        "\n".join(line if line[:1] == " " else textwrap.fill(line, _LINE_WIDTH) for line in group) for group in groups
    )
    return "\n\n".join(filter(None, texts))


def format_percent(fraction: float) -> str:
    """Format `fraction` with two significant digits.

    >>> format_percent(0.314), format_percent(0.0042), format_percent(1)
    ('31%', '0.42%', '100%')
    """
    return f"{float(f'{100 * fraction:.2g}'):g}%" if fraction >= 1e-4 or not fraction else "under 0.01%"


def format_count(number: int, noun: str) -> str:
    """Format `number` with the singular or plural of `noun`."""
    return f"{number:,} {noun}{'s' * (number != 1)}"
