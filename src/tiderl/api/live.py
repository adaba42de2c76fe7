"""Retrain a real system from its logs."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from tiderl._base.errors import InputError, unwrap_interrupts
from tiderl._base.files import FilePath, prefix_errors
from tiderl.api.assessment import resolve_rule
from tiderl.api.logs import resolve_log
from tiderl.api.sources import resolve_algorithm
from tiderl.data.logged.labels import StopReason
from tiderl.performative.algorithms import CUSTOM_NAME, build_algorithms
from tiderl.performative.live import ADJUSTABLE_SETTINGS, LiveRetrainer, Update
from tiderl.performative.weekly import files
from tiderl.performative.weekly.cautious_update import CautiousUpdater


class Retrainer(LiveRetrainer):
    """Retrain a live system: give it each deployment's log, and get the next policy.

    By default it improves on the baseline as far as the data support, and says what that will earn.

    Args:
        discount: It may be 1 if the log's episodes end.
        **settings: `baseline`, the policy that was in place: a policy, a table, a file of either, a mapping from
            states or a function of the state. By default it is estimated from the log. `allowed`, the actions to try
            although no log has shown them in that state: "all", a table, a mapping or a function. `risk`, the loss
            that is tolerated, as a share of the baseline's value: 0.01. `exploration`, the largest share of the
            traffic to explore with. `max_share`, as in `{"call": 0.05}`. `forbidden`, as in
            `{"call": "age < 30", "email": True}`. `max_rules`, for a policy of so many readable rules. Also the
            `method`, `delay`, `growth`, `solver` and `seed` of `retrain`. `regularization` or `overlap` selects
            `solver="newton"`.

    Examples:
        >>> log = {"state": ["new"] * 80, "action": ["wait", "offer"] * 40, "reward": [0, 1] * 40, "done": [True] * 80}
        >>> retrainer = Retrainer(discount=0.9)
        >>> update = retrainer.update(log)
        >>> update.policy.act("new"), round(update.lift, 2)
        ('offer', 0.5)
        >>> retrainer.undo().deployments
        0
    """

    def __init__(self, discount: float, **settings: Any) -> None:
        super().__init__(discount, **settings | _resolve_algorithms(settings))
        self._revisions: dict[Path, str] = {}  # of each file, when it was last loaded or saved

    def _serialize_rule(self, name: str, source: Any) -> Any:
        return resolve_rule(name, source)

    @unwrap_interrupts()
    def update(
        self,
        log: Any,
        columns: Mapping[str, str | Sequence[str] | None] | None = None,
        *,
        bins: Mapping[str, int | Sequence[float]] | None = None,
        query: str | None = None,
        exact_labels: bool = False,
        stopped: StopReason | None = None,
        replace: bool = False,
        accept: bool = False,
        force: bool = False,
    ) -> Update:
        """Take a log of one or more deployments. Those that are held already are skipped.

        Args:
            log: A `Log`, or anything that `read_log` takes.
            columns: As in `read_log`, and remembered for later logs. So are `bins`, `exact_labels` and `stopped`.
            bins: As in `read_log`.
            query: As in `read_log`.
            exact_labels: As in `read_log`.
            stopped: As in `read_log`.
            replace: Let a deployment whose rows have changed replace the stored one.
            accept: Take a deployment although it looks broken.
            force: Retrain now, even if the schedule would wait for more deployments.
        """
        parsed_log = resolve_log(
            log,
            columns,
            bins=bins,
            query=query,
            exact_labels=exact_labels,
            stopped=stopped,
            discount=self.settings["discount"],
            extra_columns=self.updater.solver.limits.columns if isinstance(self.updater, CautiousUpdater) else (),
            state=self.state,
            replace=replace,
        )
        return self.apply_log(parsed_log, force=force, replace=replace, accept=accept)

    def save(self, path: FilePath) -> None:
        """Write the state atomically. Raise `InputError` if that would lose another writer's update."""
        target = Path(path).resolve()
        self.state = self.state.record_settings(self.settings)
        self._revisions[target] = files.save_state(path, self.settings, self.state, self._revisions.get(target))

    @classmethod
    def load(cls, path: FilePath, *, method: Any = None, solver: Any = None) -> Self:
        """Go on from a saved state. It holds no code, so a `method` or a `solver` of your own must be given again."""
        stored, state, revision = files.load_state(path)
        with prefix_errors(path):
            try:
                algorithms = {}
                for kind, custom in (("method", method), ("solver", solver)):
                    if (stored[kind] == CUSTOM_NAME) != (custom is not None):
                        cause = (
                            f"your own {kind}, so give that again" if custom is None else f"the {kind} {stored[kind]}"
                        )
                        raise InputError(f"it was made with {cause}.")
                    algorithms[kind] = stored[kind] if custom is None else resolve_algorithm(custom)
                built = build_algorithms(algorithms["method"], algorithms["solver"], stored, stored=True)
                retrainer = cls(stored["discount"], seed=stored["seed"], **built.settings | algorithms)
            except (KeyError, TypeError) as error:
                raise InputError(f"its settings are damaged: {error}") from None
        retrainer.state = state.record_settings(retrainer.settings)
        retrainer._revisions[Path(path).resolve()] = revision
        return retrainer

    @classmethod
    @contextmanager
    def open(cls, path: FilePath, **settings: Any) -> Iterator[Self]:
        """Wait for other updates of a state, load it, and save it unless the block fails.

        If there is no such file yet, the settings make a new retrainer. Otherwise they must be those that it holds,
        but for those that `adjust` can change.
        """
        with files.lock_state(path):
            retrainer = cls._resume_state(path, settings) if Path(path).exists() else cls.from_settings(settings)
            yield retrainer
            retrainer.save(path)

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> Self:
        """A new retrainer, from settings that may lack the discount."""
        if "discount" not in settings:
            raise InputError("a log does not say how to discount. Give --discount.")
        return cls(**settings)

    @classmethod
    def _resume_state(cls, path: FilePath, settings: dict[str, Any]) -> Self:
        custom = {kind: choice for kind, choice in _resolve_algorithms(settings).items() if not isinstance(choice, str)}
        retrainer = cls.load(path, **custom)
        changes = {}
        if isinstance(retrainer.updater, CautiousUpdater):
            changes = {name: value for name, value in settings.items() if name in ADJUSTABLE_SETTINGS}
            retrainer.adjust(**changes)
        for name, value in settings.items():
            if name not in custom | changes and retrainer.settings.get(name) != value:
                stored = (
                    f"with --{name} {retrainer.settings[name]}, not {value}" if name in retrainer.settings else None
                )
                origin = stored or f"with a method and a solver that take no --{name}"
                raise InputError(f"{path} was made {origin}. Leave the option out, or start a new state.")
        return retrainer


def _resolve_algorithms(settings: dict[str, Any]) -> dict[str, Any]:
    return {kind: resolve_algorithm(settings[kind]) for kind in ("method", "solver") if kind in settings}
