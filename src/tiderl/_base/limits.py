"""Size limits, above which input is refused before memory is allocated. docs/formats.md lists them."""

from tiderl._base.errors import InputError

STATES = 5_000_000
PAIRS = 50_000_000  # states × actions
OUTCOMES = 50_000_000
AGENT_STATES = 200_000
ENTRIES = 50_000_000  # Of a policy, a memory table or a chain
LOG_ROWS = 200_000_000
ROUNDS = 10_000_000
RUNS = 1_000_000
FILE_BYTES = 1_000_000_000


def require_within(what: str, size: float, limit: int, remedy: str = "") -> None:
    if size > limit:
        amount = f"{size:,.0f}" if size < 1e18 else "more than 10^18"
        raise InputError(f"{amount} {what} are above the limit of {limit:,}. {remedy}".strip())
