"""The JSON body of a feature policy's file: its bins and lookup tables, as plain numbers."""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from tiderl._base.arrays import Array
from tiderl._base.errors import InputError
from tiderl.core.model.spaces import Spaces
from tiderl.offline.features.action_values import ActionValueModel, EffectScale, StepModel
from tiderl.offline.features.additive import SHARED, AdditiveModel, ProductTerm
from tiderl.offline.features.encoding import ColumnEncoding
from tiderl.offline.features.explanation import FeatureExplanation
from tiderl.offline.features.policy import FeaturePolicy
from tiderl.offline.learner import Mixture

type _StoredAdditiveModel = tuple[list[float], list[tuple[int, list[int], list[list[float]]]]]


class _StoredValueModel(msgspec.Struct):
    discount: float
    hazard: _StoredAdditiveModel
    reward: _StoredAdditiveModel
    terminal_reward: _StoredAdditiveModel
    action_weights: list[float]
    level: _StoredAdditiveModel
    slope: _StoredAdditiveModel
    scale: tuple[float, float, float]
    effects: _StoredAdditiveModel


class _StoredFeaturePolicy(msgspec.Struct):
    features: tuple[ColumnEncoding, ...]
    explanation: FeatureExplanation
    mixture: dict[str, float | list[float]]
    temperature: float
    opened_actions: list[bool]
    baseline_model: _StoredAdditiveModel
    support_model: _StoredAdditiveModel
    value_models: list[_StoredValueModel]


def encode_feature_policy(policy: FeaturePolicy) -> dict[str, Any]:
    """Return the keys that follow the file's header, as built-in types."""
    value_models = [
        model.step._asdict() | {name: part for name, part in model._asdict().items() if name != "step"}
        for model in policy.value_models
    ]
    content = {
        "features": policy.encodings,
        "explanation": policy.explanation,
        "mixture": policy.mixture._asdict(),
        "temperature": policy.temperature,
        "opened_actions": policy.opened_actions,
        "baseline_model": policy.baseline_model,
        "support_model": policy.support_model,
        "value_models": value_models,
    }
    return msgspec.to_builtins(content, enc_hook=lambda array: array.tolist())


def decode_feature_policy(spaces: Spaces, content: dict[str, Any]) -> FeaturePolicy:
    """Rebuild a policy from its file's `content`. An `InputError` or a `msgspec.ValidationError` names any fault."""
    stored = msgspec.convert(content, _StoredFeaturePolicy)
    action_count = len(spaces.actions)

    def convert_vector(name: str, values: Sequence[float]) -> Array:
        _require_valid(len(values) == action_count, f"{name} must have one entry for each action")
        return np.array(values)

    def convert_model(model: _StoredAdditiveModel, is_shared: bool = False) -> AdditiveModel:
        terms = []
        for action, columns, tables in model[1]:
            _require_valid(SHARED <= action < (0 if is_shared else action_count), f"a term has the action {action}")
            _require_valid(all(0 <= column < len(stored.features) for column in columns), "a term has no such column")
            sizes = [stored.features[column].bin_count for column in columns]
            _require_valid(list(map(len, tables)) == sizes, "a term must have one value for each bin of its columns")
            terms.append(ProductTerm(action, tuple(columns), tuple(np.array(table, np.float32) for table in tables)))
        _require_valid(not is_shared or len(model[0]) == 1, "a shared model must have one intercept")
        return AdditiveModel(np.array(model[0]) if is_shared else convert_vector("intercepts", model[0]), tuple(terms))

    value_models = tuple(
        ActionValueModel(
            StepModel(model.discount, *map(convert_model, (model.hazard, model.reward, model.terminal_reward))),
            convert_vector("action_weights", model.action_weights),
            convert_model(model.level, is_shared=True),
            convert_model(model.slope, is_shared=True),
            EffectScale(*model.scale),
            convert_model(model.effects),
        )
        for model in stored.value_models
    )
    _require_valid(stored.mixture.keys() <= set(Mixture._fields), "mixture has an unknown key")
    parts: dict[str, Any] = {
        name: convert_vector(name, value) if isinstance(value, list) else value
        for name, value in stored.mixture.items()
    }
    mixture = Mixture(**parts)
    is_fraction = [isinstance(weight, float) and 0 <= weight <= 1 for weight in (mixture.step, mixture.exploration)]
    _require_valid(all(is_fraction), "step and exploration must be from 0 to 1")
    _require_valid(bool(value_models) or not mixture.step, "value_models is empty")
    _require_valid(stored.temperature > 0, "temperature must be above 0")
    return FeaturePolicy(
        spaces,
        stored.features,
        value_models,
        convert_model(stored.baseline_model),
        convert_model(stored.support_model),
        convert_vector("opened_actions", stored.opened_actions),
        stored.temperature,
        mixture,
        stored.explanation,
    )


def _require_valid(condition: bool, fault: str) -> None:
    if not condition:
        raise InputError(f"this is not a valid policy file: {fault}.")
