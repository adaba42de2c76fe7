"""The verbs that a study can run. To add one, add a line to `JOBS`."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

from tiderl import api
from tiderl._base.progress import Progress

# The study supplies these itself. A time limit would make results depend on the machine.
_RESERVED = {"seed", "seeds", "workers", "progress", "discount", "time_limit", "columns"}


class Job(NamedTuple):
    """A verb whose first argument is a model or a world, and whose result is a number or a `Result`.

    Attributes:
        verb: Its name in `api`, which imports only the verbs that are used.
        takes_world: Whether it takes a world, which is then built from each seed.
        overrides: Defaults that replace those of the verb's signature.
        settings_resolver: The name in `api` of a function that returns the defaults that the signature does not show.
        axes: The curves that a study may plot against. The first is the default.
        metrics: The curves that it may plot. The first two are the default.
    """

    verb: str
    takes_world: bool = False
    overrides: Mapping[str, Any] = {}
    settings_resolver: str = ""
    axes: tuple[str, ...] = ()
    metrics: tuple[str, ...] = ()

    def get_defaults(self) -> dict[str, Any]:
        """Map each setting that a study may give to its default in the verb's signature."""
        return {name: value for name, value in _get_keyword_defaults(self.verb).items() if name not in _RESERVED}

    def resolve_settings(self, subject: Any, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return the settings with their defaults. They identify a run, and are not passed to the verb."""
        settings = {**self.get_defaults(), **self.overrides, **given}
        return settings | getattr(api, self.settings_resolver)(subject, **given) if self.settings_resolver else settings

    def call_verb(self, subject: Any, given: Mapping[str, Any], seed: int, progress: Progress) -> Any:
        available = {"seed": seed, "progress": progress}
        accepted = {name: value for name, value in available.items() if name in _get_keyword_defaults(self.verb)}
        return getattr(api, self.verb)(subject, **{**self.overrides, **given}, **accepted)


@functools.cache
def _get_keyword_defaults(verb: str) -> dict[str, Any]:
    _, *others = inspect.signature(getattr(api, verb)).parameters.values()
    return {part.name: part.default for part in others if part.kind is not part.VAR_KEYWORD}


JOBS = {
    "retrain": Job(
        "retrain",
        takes_world=True,
        settings_resolver="resolve_retrain_settings",
        axes=("round", "retrainings", "samples", "samples_used"),
        metrics=("value", "distance_to_stable", "distance_to_final", "sampled_return", "suboptimality", "step_size"),
    ),
    "optimum": Job("optimum", takes_world=True),
    "pasql": Job("pasql"),
    "learn": Job("learn"),
    "plan": Job("plan", overrides={"effort": 2.0}),
    "evaluate": Job("evaluate"),
    "rollout": Job("rollout"),
}
