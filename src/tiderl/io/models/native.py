"""The native model file: a compressed NumPy archive of the outcome table, with a JSON header."""

import dataclasses
import math
import zipfile
import zlib
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from tiderl._base import limits
from tiderl._base.arrays import Array, convert_to_floats
from tiderl._base.errors import InputError, quote_name
from tiderl._base.files import FilePath, require_version, write_atomically
from tiderl.core.model.model import Model
from tiderl.core.model.spaces import ActionType, LabeledNames, Names, Spaces, freeze_value
from tiderl.core.model.validation import require_size

VERSION = 2
COLUMNS = ("state", "action", "next_state", "observation", "probability", "reward", "ends")
_READ_ERRORS = (zipfile.BadZipFile, zlib.error, KeyError, ValueError, EOFError, MemoryError, RuntimeError)


class ModelHeader(msgspec.Struct, frozen=True):
    """All of a model but its outcomes, its start and its first observations."""

    states: Names
    spaces: Spaces
    discount: float
    costs: bool
    horizon: int | None = None
    estimated: bool = False
    final_rewards: list[float] | None = None
    state_columns: Names = ()
    must_terminate: bool = False


class _Version1Header(msgspec.Struct):
    """The header of version 1."""

    states: Names
    actions: Names
    observations: Names
    discount: float
    costs: bool
    action_type: ActionType
    hidden: tuple[int, ...]


def build_header(model: Model) -> ModelHeader:
    return ModelHeader(
        states=model.states,
        spaces=model.spaces,
        discount=model.discount,
        costs=model.costs,
        horizon=model.horizon,
        estimated=model.estimated,
        final_rewards=None if model.final_rewards is None else model.final_rewards.tolist(),
        state_columns=model.state_columns,
        must_terminate=model.must_terminate,
    )


def read_header(content: bytes, version: object) -> ModelHeader:
    """A header from its JSON, in either version."""
    require_version(version, 1, VERSION)
    if version == VERSION:
        return msgspec.json.decode(content, type=ModelHeader)
    old = msgspec.json.decode(content, type=_Version1Header)
    spaces = Spaces(old.actions, old.observations, True, old.action_type, old.hidden)
    return ModelHeader(old.states, spaces, old.discount, old.costs)


def get_outcome_columns(model: Model) -> dict[str, Array]:
    """The outcomes, with rewards in the model's own sign."""
    _, target, observation, weight, reward, ends = model.table
    values = (*np.divmod(model.table.rows, len(model.actions)), target, observation, weight, model.signed(reward), ends)
    return dict(zip(COLUMNS, values, strict=True))


def assemble_model(
    header: ModelHeader, columns: Mapping[str, Any], start: Any, first: Any, discount: float | None
) -> Model:
    """The model that was stored, at another discount if one is given."""
    model = Model.from_outcomes(
        **{name: columns[name] for name in COLUMNS},
        states=header.states,
        actions=header.spaces.actions,
        observations=header.spaces.observations,
        first_observation=first,
        start=start,
        discount=header.discount,
        costs=header.costs,
        horizon=header.horizon,
    )
    parts = freeze_value(header.spaces.action_parts)
    final = header.final_rewards
    model = model.with_parts(
        spaces=dataclasses.replace(header.spaces, observes_first=first is not None, action_parts=parts),
        states=LabeledNames(header.states, columns=header.state_columns),
        estimated=header.estimated,
        must_terminate=header.must_terminate,
        final_rewards=None if final is None else convert_to_floats("final_rewards", final, (len(header.states),)),
    )
    return model if discount in (None, header.discount) else model.replace(discount=discount)


def write_native(model: Model, path: FilePath) -> None:
    arrays: dict[str, Any] = get_outcome_columns(model) | {"start": model.initial}
    if model.first_observation is not None:
        arrays["first_observation"] = model.first_observation
    header = np.frombuffer(msgspec.json.encode(build_header(model)), np.uint8)
    with write_atomically(path) as temporary, temporary.open("wb") as file:
        np.savez_compressed(file, format_version=VERSION, header=header, **arrays)


def read_native(path: FilePath, discount: float | None) -> Model:
    """Read an archive. The sizes that its arrays declare are checked before any of them is unpacked."""
    try:
        with np.load(path, allow_pickle=False) as archive:
            if "format_version" not in archive:
                require_version(None, VERSION)
            unpacked = sum(member.file_size for member in archive.zip.infolist())
            limits.require_within("unpacked bytes", unpacked, 3 * limits.FILE_BYTES)
            _require_length(archive, "format_version", 1)
            version = archive["format_version"].item()
            require_version(version, 1, VERSION)
            limits.require_within("bytes of names", _get_length(archive, "header", 1), limits.FILE_BYTES // 4)
            header = read_header(archive["header"].tobytes(), version)
            require_size(len(header.states), len(header.spaces.actions))
            outcomes = _get_length(archive, "state")
            limits.require_within("outcomes", outcomes, limits.OUTCOMES)
            for name in COLUMNS:
                _require_length(archive, name, outcomes)
            for name in {"start", "first_observation"} & {"start", *archive}:
                _require_length(archive, name, len(header.states))
            return assemble_model(header, archive, archive["start"], archive.get("first_observation"), discount)
    except InputError:
        raise
    except (*_READ_ERRORS, msgspec.DecodeError) as error:
        raise InputError(f"this is not a whole tiderl model file: {error}.") from None


def _get_length(archive: Any, name: str, max_item_size: int = 8) -> int:
    """The number of entries that an array declares."""
    with archive.zip.open(f"{name}.npy") as member:
        np.lib.format.read_magic(member)
        shape, _, dtype = np.lib.format.read_array_header_1_0(member)
    if len(shape) > 1 or dtype.kind not in "biuf" or dtype.itemsize > max_item_size:
        raise ValueError(f"{quote_name(name)} is not a column of numbers")
    return math.prod(shape)


def _require_length(archive: Any, name: str, expected: int) -> None:
    if (found := _get_length(archive, name)) != expected:
        raise ValueError(f"{quote_name(name)} has {found:,} entries, not {expected:,}")
