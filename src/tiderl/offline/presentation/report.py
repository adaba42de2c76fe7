"""The HTML report of an update: one page without scripts or network requests."""

from collections.abc import Sequence
from importlib import resources

import jinja2

from tiderl._base.files import FilePath, write_text
from tiderl.core.policy.policy import Policy, TablePolicy
from tiderl.offline import formatting
from tiderl.offline.presentation import charts
from tiderl.offline.presentation.findings import ASSUMPTION, Findings

_MAX_STATES = 1000


def write_report(path: FilePath, policy: Policy, findings: Findings | None, remarks: Sequence[str]) -> None:
    """Write the page to `path`. Without `findings`, it has only `remarks` and the policy."""
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    template = environment.from_string(resources.files(__package__).joinpath("report.html.jinja").read_text("utf-8"))
    states, table = (policy.agent_states, policy.table[0]) if isinstance(policy, TablePolicy) else ((), [])
    page = template.render(
        findings=findings,
        remarks=remarks,
        assumption=ASSUMPTION,
        formatting=formatting,
        charts=charts,
        columns=", ".join(policy.spaces.columns) or "state",
        actions=policy.actions,
        rows=list(zip(states[:_MAX_STATES], table, strict=False)),
        omitted_state_count=max(len(states) - _MAX_STATES, 0),
    )
    write_text(path, page)
