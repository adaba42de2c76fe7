"""The built-in models and worlds."""

from collections.abc import Callable

from tiderl.core.model.model import Model
from tiderl.examples.applied import antibiotics, audience, maintenance, pricing, routing, tiger
from tiderl.examples.intervention import grid, grid8
from tiderl.examples.periodic import example1, example2, example3, example4
from tiderl.performative.world import World
lazy from tiderl.examples.retention import Retention
lazy from tiderl.examples.subscriptions import Subscriptions

MODELS: dict[str, Callable[..., Model]] = {
    build.__name__: build for build in (example1, example2, example3, example4, tiger, maintenance)
}
WORLDS: dict[str, Callable[..., World]] = {
    build.__name__: build for build in (grid, grid8, routing, pricing, audience, antibiotics)
}

__all__ = [
    "MODELS",
    "WORLDS",
    "Retention",
    "Subscriptions",
    "antibiotics",
    "audience",
    "example1",
    "example2",
    "example3",
    "example4",
    "grid",
    "grid8",
    "maintenance",
    "pricing",
    "routing",
    "tiger",
]
