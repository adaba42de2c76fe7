"""The public function that fits a model to a log."""

from collections.abc import Mapping
from typing import Any

from tiderl._base.errors import InputError, require_number, unwrap_interrupts
from tiderl._base.progress import Progress, ignore_progress
from tiderl.data.log import Log
lazy from tiderl.data.fitting.fit import fit_hidden, fit_visible
lazy from tiderl.data.fitting.fitted import FittedModel
lazy from tiderl.io.tables.logs import read_log


@unwrap_interrupts()
def fit(
    log: Any,
    columns: Mapping[str, Any] | None = None,
    *,
    bins: Mapping[str, Any] | None = None,
    query: str | None = None,
    discount: float = 0.95,
    hidden_states: int | None = None,
    visible: bool = False,
    seed: int = 0,
    workers: int | None = None,
    progress: Progress = ignore_progress,
) -> FittedModel:
    """Estimate a `Model` from a log, with hidden states where they predict held-out episodes better than none do.

    Baum–Welch maximises `Π_t P(reward_t, s_t+1 | s_t, a_t) P(y_t+1 | a_t, s_t+1)`, summed over the paths of hidden
    states, while states are split and merged. Actions with little data are penalised, so that a plan avoids them. There
    must be no confounding: the logged actions must not depend on anything that the log does not show.

    Args:
        log: A `Log`, or anything that `read_log` takes. Its `state` column holds what was observed.
        columns: As in `read_log`.
        bins: Likewise.
        query: Likewise.
        discount: The model's discount. It does not affect the fit.
        hidden_states: Their number. By default it is chosen by held-out likelihood.
        visible: Treat the logged state as the true state, and fit the empirical MDP.
        seed: The seed of the random starts. The result does not depend on the workers.
        workers: The threads to use; all cores by default.
        progress: Called with the fraction of the work that is done.

    Examples:
        >>> rows = {"state": ["new", "worn"] * 50, "action": ["use", "mend"] * 50, "reward": [3, -1] * 50}
        >>> fit(rows, visible=True)
        Model(2 states, 2 actions, fully observed, discount 0.95, estimated)
    """
    require_number("discount", discount, 0, 1)
    if visible and hidden_states is not None:
        raise InputError("hidden_states cannot apply where the state is visible.")
    log = load_log(log, columns=columns, bins=bins, query=query)
    if visible:
        progress(0)
        return fit_visible(log, float(discount))
    return fit_hidden(log, float(discount), hidden_states, seed, workers, progress)


def load_log(source: Any, **read_options: Any) -> Log:
    """Return a `Log` with at least one transition. Any other `source` is read by `read_log`."""
    if not isinstance(source, Log):
        source = read_log(source, **read_options)
    elif names := [name for name, value in read_options.items() if value]:
        raise InputError(f"{names[0]} cannot apply to a log that has been read already.")
    source.require_transitions()
    return source
