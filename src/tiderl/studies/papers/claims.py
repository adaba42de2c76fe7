"""Check a paper's claims against the runs of a study."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tiderl.studies.runs import Run
from tiderl.studies.store import Results

CheckOutcome = tuple[bool | None, str]  # None where the data cannot tell
Check = tuple[str, Callable[[Results], CheckOutcome]]


class Claim(NamedTuple):
    text: str
    verdict: str
    evidence: str


class MissingRunsError(Exception):
    """A check needs runs that failed, or that an edited study no longer has."""


def get_runs(results: Results, name: str, **settings: Any) -> list[Run]:
    """Return the runs of the one setting of experiment `name` that has the values `settings`."""
    found = [
        results.of(part, cell)
        for part in results.study.experiments
        for cell in part.cells
        if part.name == name and settings.items() <= cell.varied.items()
    ]
    if len(found) != 1:
        raise MissingRunsError(f'The experiment "{name}" has {len(found)} settings with {settings}, not one.')
    if any(run.error for run in found[0]):
        raise MissingRunsError(f'Some runs of "{name}" failed or are missing.')
    return found[0]


def check_claims(results: Results, checks: list[Check]) -> list[Claim]:
    claims = []
    for text, check in checks:
        try:
            held, evidence = check(results)
        except MissingRunsError as error:
            claims.append(Claim(text, "not checked", str(error)))
        else:
            claims.append(Claim(text, "unclear" if held is None else "held" if held else "did not hold", evidence))
    return claims
