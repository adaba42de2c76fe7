"""Resolve a name, a path or `file.py:name` to a model, an environment, a world or a policy, and save them."""

import inspect
import os
import re
import sys
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from tiderl._base.errors import (
    InputError,
    describe_failure,
    describe_unknown_name,
    quote_name,
    require_choice,
    require_discounted,
)
from tiderl._base.files import FilePath
from tiderl.core.exact.evaluation import apply_horizon
from tiderl.core.model.criterion import Horizon, parse_horizon
from tiderl.core.model.model import Model
from tiderl.core.policy.policy import Policy, TablePolicy
from tiderl.performative.world import Response, World
from tiderl.planning.constraints import Constraint, parse_constraints
lazy from tiderl.examples import MODELS, WORLDS
lazy from tiderl.io.gym import environment
lazy from tiderl.io.gym.loading import from_gymnasium
lazy from tiderl.io.models.formats import read_model, write_model
lazy from tiderl.io.policies import formats as policy_formats


def load(source: Any, discount: float | None = None, *, horizon: Horizon = None, **parameters: Any) -> Any:
    """A model, from a file, a built-in example's name, `"file.py:name"`, `"gym:ID"` or a Gymnasium environment.

    An environment without a trustworthy table comes back as a live one, which `pasql`, `learn` and `rollout` step.

    Args:
        source: What to load. A world gives its start model.
        discount: Overrides the source's own. Gymnasium has none, and gets 0.99.
        horizon: Overrides the source's own, such as an environment's time limit. "none" removes it.
        **parameters: Those of a built-in example, of the function that `file.py:name` names, or of `gymnasium.make`.
            For Gymnasium, `hide` lists the indices of a tuple observation to hide, and `observe` is a function of the
            observation. For a UMB file, `goal` is a label or a state formula, `reward` names a reward structure, and
            `costs=True` minimises.

    Examples:
        >>> load("tiger", horizon=30)
        Model(2 states, 3 actions, 2 observations, discount 0.95, horizon 30)
    """
    step_count = parse_horizon(horizon)
    subject = _load_source(source, discount, step_count, parameters)
    if horizon is None:
        return subject
    return apply_horizon(subject, horizon) if isinstance(subject, Model) else subject.replace(horizon=step_count)


def _load_source(source: Any, discount: float | None, horizon: int | None, parameters: dict[str, Any]) -> Any:
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else None
    if hasattr(source, "unwrapped") or (name or "").startswith("gym:"):
        if isinstance(parameters.get("observe"), str):
            parameters = {**parameters, "observe": load_python_object(parameters["observe"])}
        return from_gymnasium(name[4:] if name else source, 0.99 if discount is None else discount, **parameters)
    if name is None:
        subject = source.model if isinstance(source, World) else source
        if not isinstance(subject, Model) and not hasattr(subject, "estimate_value"):
            raise InputError(f"expected a model, a name, a path or an environment, not {type(source).__name__}.")
        _reject_parameters("a model that is already loaded", parameters)
        return subject if discount is None else subject.replace(discount=discount)
    if isinstance(source, str) and name in MODELS:
        return _load_source(_call_factory(name, MODELS[name], parameters), discount, None, {})
    if isinstance(source, str) and name in WORLDS:
        return load_world(name, discount=discount, **parameters).model
    if ".py:" in name:
        target = load_python_object(name)
        built = _instantiate_target(name, target, parameters, seed=0, discount=discount, horizon=horizon)
        return _load_source(built, discount, None, {})
    if name.endswith(".py"):
        raise InputError(f"{name}: name the model in it too, as in {name}:model.")
    if not Path(name).exists() and not Path(name).suffix:
        hint = f" For Gymnasium, write gym:{name}." if re.search(r"-v\d+$", name) else ""
        raise InputError(describe_unknown_name("file or built-in example", name, [*MODELS, *WORLDS]) + hint)
    return read_model(name, discount, **parameters)


def _reject_parameters(subject: str, parameters: dict[str, Any]) -> None:
    if parameters:
        raise InputError(f"{subject} has no parameter {quote_name(next(iter(parameters)))}.")


def load_model(source: Any, job: str, discount: float | None = None, **parameters: Any) -> Model:
    """As `load`, with its `horizon` too, for a job that needs the table."""
    subject = load(source, discount, **parameters)
    if not isinstance(subject, Model):
        raise InputError(
            f"{job} needs a table of transitions, and this environment has none to trust. Use learn or pasql."
        )
    return subject


def load_for_criterion(
    source: Any, criterion: str | None, discount: float | None, horizon: Horizon, /, **parameters: Any
) -> Any:
    """As `load`, after checking that `criterion`, `discount` and `horizon` agree."""
    if criterion is not None:
        require_choice("criterion", criterion, ("discounted", "total", "average"))
    if criterion in ("total", "average"):
        if discount not in (None, 1):
            raise InputError(f'criterion="{criterion}" is undiscounted, so discount={discount} cannot apply.')
        discount = 1
    subject = load(source, discount, horizon=horizon, **parameters)
    if criterion == "discounted":
        require_discounted(subject.discount, 'criterion="discounted"')
    if criterion == "average" and subject.horizon is not None:
        raise InputError(
            f'criterion="average" is a limit over infinitely many steps, but the horizon is {subject.horizon:,}. '
            'Remove it with horizon="none".'
        )
    return subject


def resolve_constraints(model: Model, constraints: Any) -> tuple[Constraint, ...]:
    """Parse pairs `(costs, limit)`, in which `costs` may be `"file.py:name"`."""
    return parse_constraints(model, constraints, partial(load_python_object, reuse_module=True))


def load_world(source: Any, seed: int = 0, discount: float | None = None, **parameters: Any) -> World:
    """A built-in world, or `"file.py:name"` for a `World` or a function that returns one. The file is run as Python.

    The function gets the parameters, and also `seed` and `discount` if it has arguments of those names. A `World` is
    taken as it is.

    Examples:
        >>> load_world("pricing", stock=3).model
        Model(3 states, 4 actions, fully observed, discount 0.9)
    """
    if isinstance(source, World):
        _reject_parameters("a world that is already built", parameters)
        return _apply_discount(source, discount)
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"expected a World, not {type(source).__name__}. Make one with World(model, respond).")
    name = os.fspath(source)
    if ".py:" not in name:
        if name.endswith(".py"):
            raise InputError(f"{name}: name the world in it too, as in {name}:world.")
        if ":" in name:
            raise InputError(f"{name}: write a world of your own as FILE.py:NAME.")
        require_choice("built-in world", name, WORLDS)
    target = _instantiate_target(
        name, WORLDS.get(name) or load_python_object(name), parameters, seed=seed, discount=discount
    )
    if not isinstance(target, World):
        raise InputError(f"{name} must be a World, or a function that returns one, but gives {type(target).__name__}.")
    return _apply_discount(target, discount)


def _instantiate_target(name: str, target: Any, parameters: dict[str, Any], **settings: Any) -> Any:
    """`target` itself or, if it is a function, its result. It gets those `settings` that it has parameters for."""
    if not callable(target):
        if parameters:
            raise InputError(f"{name} is not a function, so it takes no parameters.")
        return target
    if inspect.isgeneratorfunction(target):
        raise InputError(f"{name} is a step function. Name a model instead: model = td.Model.from_function(...).")
    accepted = inspect.signature(target).parameters
    defaults = {key: value for key, value in settings.items() if key in accepted and value is not None}
    return _call_factory(name, target, defaults | parameters)


def _apply_discount(world: World, discount: float | None) -> World:
    if discount is None or discount == world.model.discount:
        return world
    respond = partial(_respond_at_discount, world.respond, world.model.discount)
    return replace(world, model=world.model.replace(discount=discount), respond=respond)


def _respond_at_discount(respond: Response, response_discount: float, model: Model, policy: TablePolicy) -> Model:
    """Call a response function with the discount that it was written for."""
    response = respond(model.replace(discount=response_discount), policy)
    return response.replace(discount=model.discount) if isinstance(response, Model) else response


def resolve_algorithm(choice: Any) -> Any:
    """The schedule or learner that `"file.py:name"` names. Anything else stays as it is."""
    return load_python_object(choice) if isinstance(choice, str) and ".py:" in choice else choice


def load_python_object(reference: str, reuse_module: bool = False) -> Any:
    """The object that `file.py:name` names.

    The file is run on every call, so that runs share no state. With `reuse_module`, an unchanged file is not run again,
    so that a rule or a cost function sees the same classes as the model from that file.
    """
    file, _, name = reference.rpartition(":")
    path = Path(file).resolve()
    if not path.is_file():
        raise InputError(f"{file}: no such file.")
    source = path.read_bytes()
    module_name = f"_tiderl_user_{path.stem}"
    module = sys.modules.get(module_name)
    if not reuse_module or module is None or vars(module).get("__source__") != (path, source):
        module = sys.modules[module_name] = ModuleType(module_name)
        module.__file__ = str(path)
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # As for a script, so that it can import its sibling modules.
        try:
            # An import would use cached bytecode, which misses an edit made within the same second.
            exec(compile(source, file, "exec"), vars(module))
        except Exception as error:
            raise InputError(f"{file}: {describe_failure(error)}") from error
        vars(module)["__source__"] = (path, source)
    if not hasattr(module, name):
        raise InputError(f"{file}: {describe_unknown_name('name', name, [k for k in vars(module) if k[0] != '_'])}")
    return getattr(module, name)


def to_gymnasium(model_or_world: Any) -> Any:
    """A Gymnasium environment that follows a model. That of a world also has `deploy(policy)`.

    Examples:
        >>> to_gymnasium("tiger").observation_names
        ('<start>', 'hear-left', 'hear-right')
    """
    source = model_or_world
    if isinstance(source, str) and ".py:" in source:
        source = _instantiate_target(source, load_python_object(source), {}, seed=0)
    if isinstance(source, World) or (isinstance(source, str) and source in WORLDS):
        return environment.to_gymnasium(load_world(source))
    return environment.to_gymnasium(load_model(source, "an environment"))


def load_policy(path: FilePath, model: Any = None) -> Policy:
    """Read a policy: our `.json`, SARSOP's `.policy`, or pomdp-solve's `.alpha` or `.pg`.

    The last three hold only numbers, and need their `model`: anything that `load` takes.
    """
    return policy_formats.load_policy(path, None if model is None else load_model(model, "reading a policy"))


def resolve_policy(source: Any, *keywords: str, model: Any = None) -> Any:
    """Read a policy file or a rule's `file.py:name`, unless `source` is one of `keywords` or is not a path."""
    if isinstance(source, str) and ".py:" in source:
        return load_python_object(source, reuse_module=True)
    if isinstance(source, os.PathLike) or (isinstance(source, str) and source not in keywords):
        return load_policy(source, model if isinstance(model, Model) else None)
    return source


def save(item: Model | Policy, path: FilePath, model: Any = None) -> None:
    """Write a model or a policy atomically. The suffix selects the format. A retrainer's state is never overwritten.

    Args:
        item: A model, for `.pomdp`, `.mdp`, `.npz` or `.csv`. A warning says what that format cannot hold. Or a policy,
            for `.json`, `.csv`, `.dot`, SARSOP's `.policy`, or pomdp-solve's `.alpha` and `.pg`.
        path: Where to write.
        model: For those last three, the policy's model, unless `plan` made the policy.
    """
    for warning in write_item(item, path, model):
        warnings.warn(warning, stacklevel=2)


def write_item(item: Model | Policy, path: FilePath, model: Any = None) -> list[str]:
    """As `save`, but it returns the warnings."""
    if isinstance(item, Policy):
        policy_formats.save_policy(item, path, None if model is None else load_model(model, "writing a policy"))
        return []
    if not isinstance(item, Model):
        raise InputError(f"only a Model or a Policy can be saved, not {type(item).__name__}. Try its .policy.")
    if model is not None:
        raise InputError("model is for saving a policy, so it cannot apply to a model.")
    return write_model(item, path)


def _call_factory(name: str, build: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    accepted = inspect.signature(build).parameters
    if all(part.kind is not part.VAR_KEYWORD for part in accepted.values()):
        for key in parameters:
            require_choice(f"parameter of {name} called", key, accepted)
    try:
        return build(**parameters)
    except Exception as error:
        raise InputError(f"{name}: {describe_failure(error)}") from error
