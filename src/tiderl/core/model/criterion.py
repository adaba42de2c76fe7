"""The optimality criterion: which rewards a value sums, and with what weights."""

import math
from dataclasses import dataclass

from tiderl._base import limits
from tiderl._base.errors import InputError, quote_name, require_count

Horizon = int | str | None
"""As an argument: a number of steps, "none" to remove the model's horizon, or None to keep it."""

_EFFECTIVE_HORIZONS = 5  # After 5 / (1 − discount) steps, less than 1% of the discounted weight remains.


@dataclass(frozen=True)
class Criterion:
    """The value is `E Σ discount^t reward_t`, over the steps before the horizon or the episode's end.

    >>> print(Criterion(0.99, 100))
    discount 0.99, horizon 100
    >>> Criterion(0.9).compute_episode_length()
    50
    """

    discount: float
    horizon: int | None = None

    @property
    def is_infinite_discounted(self) -> bool:
        """Whether the sum is discounted and has no last step."""
        return self.horizon is None and self.discount < 1

    @property
    def is_undiscounted_total(self) -> bool:
        """Whether only the end of the episode keeps the sum finite."""
        return self.horizon is None and self.discount == 1

    def compute_episode_length(self, effective_horizons: float = _EFFECTIVE_HORIZONS) -> int:
        """Where to truncate a sampled episode: at the horizon, or after `effective_horizons / (1 − discount)` steps."""
        step_count = math.inf if self.discount == 1 else round(effective_horizons / (1 - self.discount))
        return int(min(step_count, self.horizon or limits.ROUNDS))

    def __str__(self) -> str:
        discount = f"{self.discount:g}" if self.discount < 0.99999 or self.discount == 1 else repr(self.discount)
        return f"discount {discount}" + ("" if self.horizon is None else f", horizon {self.horizon:,}")


def parse_horizon(given: Horizon | float) -> int | None:
    """A number of steps, or None for "none" and infinity. The number may be given as text."""
    if isinstance(given, str):
        if given.strip().lower() == "none":
            return None
        if not given.strip().isdecimal():
            raise InputError(f'horizon must be a whole number of steps or "none", not {quote_name(given)}.')
        given = int(given)
    if given is None or given == math.inf:
        return None
    require_count("horizon", given, 1, limits.ROUNDS)
    return int(given)
