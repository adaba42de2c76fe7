"""Decode a UMB (unified Markov binary) archive: a tar file of little-endian arrays, described by `index.json`."""

import gzip
import lzma
import tarfile
import zlib
from functools import cached_property
from itertools import pairwise
from typing import Annotated

import msgspec
import numpy as np

from tiderl._base import limits
from tiderl._base.arrays import Array
from tiderl._base.errors import InputError, quote_name
from tiderl._base.files import FilePath
from tiderl.core.model.validation import require_size

_MAX_INDEX_BYTES = 10_000_000
_DEFAULT_BIT_COUNTS = frozendict(bool=1, int=64, uint=64)
_COMPRESSION_ERRORS = (EOFError, gzip.BadGzipFile, zlib.error, lzma.LZMAError)


class _ValueType(msgspec.Struct):
    type: str
    size: int | None = None


class _Annotation(msgspec.Struct, rename="kebab"):
    applies_to: list[str]
    type: _ValueType
    alias: str | None = None


class _Variable(msgspec.Struct, rename="kebab"):
    """One bit field of a state's valuation: a variable, or padding."""

    name: str = ""
    type: _ValueType | None = None
    offset: Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)] = 0
    is_optional: bool = False
    padding: int = 0


class _ValuationClass(msgspec.Struct):
    variables: list[_Variable]


class _Valuations(msgspec.Struct):
    classes: list[_ValuationClass]


class _TransitionSystem(msgspec.Struct, rename="kebab"):
    time: str
    player_count: int = msgspec.field(name="#players")
    state_count: int = msgspec.field(name="#states")
    choice_count: int = msgspec.field(name="#choices")
    branch_count: int = msgspec.field(name="#branches")
    action_count: int = msgspec.field(name="#choice-actions", default=0)
    observation_count: int = msgspec.field(name="#observations", default=0)
    observations_apply_to: str = "states"
    branch_probability_type: _ValueType | None = None
    observation_probability_type: _ValueType | None = None


class _ArchiveIndex(msgspec.Struct, rename="kebab"):
    format_version: int
    transition_system: _TransitionSystem
    annotations: dict[str, dict[str, _Annotation]] = {}
    valuations: dict[str, _Valuations] = {}


class UmbArchive:
    """The arrays of a discrete-time model. Each state has a range of choices, and each choice a range of branches."""

    def __init__(self, path: FilePath) -> None:
        self._members: dict[str, bytes] = {}
        try:
            with tarfile.open(path) as archive:
                self._read_members(archive)
        except (*_COMPRESSION_ERRORS, tarfile.TarError, msgspec.DecodeError, RecursionError) as error:
            cause = str(error).splitlines()[0].rstrip(":")
            raise InputError(f"this is not a complete UMB archive: {cause}.") from None
        if "index.json" not in self._members:
            raise InputError("this is not a UMB archive: it has no index.json.")

    def _read_members(self, archive: tarfile.TarFile) -> None:
        byte_count = 0
        for member in archive:
            name = member.name.removeprefix("./")
            byte_count += member.size
            limits.require_within("unpacked bytes", byte_count, 3 * limits.FILE_BYTES)
            if name == "index.json":
                limits.require_within("bytes of index.json", member.size, _MAX_INDEX_BYTES)
            if member.isfile() and (stream := archive.extractfile(member)):
                self._members[name] = stream.read()
                if name == "index.json":  # It comes first, so an oversized model is rejected before it is unpacked.
                    self._index = _parse_index(self._members[name])
                    self.system = self._index.transition_system
        # gzip and xz verify their checksum at the end of the stream, which tarfile does not reach.
        assert archive.fileobj is not None
        while padding := archive.fileobj.read(2**20):
            byte_count += len(padding)
            limits.require_within("unpacked bytes", byte_count, 3 * limits.FILE_BYTES)

    def get_array(self, name: str, dtype: str, length: int) -> Array:
        """The member `name` as `length` values of `dtype`."""
        if name not in self._members:
            raise InputError(f"the archive has no {name}.")
        expected = length * np.dtype(dtype).itemsize
        if len(self._members[name]) != expected:
            raise InputError(f"{name} has {len(self._members[name]):,} bytes, but index.json implies {expected:,}.")
        return np.frombuffer(self._members[name], dtype)

    def get_indices(self, name: str, dtype: str, length: int, bound: int) -> Array:
        """The member `name` as `length` indices below `bound`."""
        indices = self.get_array(name, dtype, length)
        if indices.max(initial=0) >= bound:
            raise InputError(f"{name} holds the index {indices.max():,}, but indices must be below {bound:,}.")
        return indices.astype(np.int64)

    def get_offsets(self, name: str, range_count: int, total: int) -> Array:
        """The CSR offsets that split `total` entries into `range_count` ranges. By default each range has one entry."""
        offsets = np.arange(range_count + 1)
        if name in self._members:
            offsets = self.get_indices(name, "<u8", range_count + 1, total + 1)
        if offsets[0] or offsets[-1] != total or (np.diff(offsets) < 0).any():
            raise InputError(f"{name} must hold offsets that increase from 0 to {total:,}.")
        return offsets

    def get_state_mask(self, name: str) -> Array:
        """The bit set `name`, as one Boolean for each state."""
        count = self.system.state_count
        return np.unpackbits(self.get_array(name, "u1", -(-count // 64) * 8), count=count, bitorder="little") == 1

    def list_annotations(self, group: str) -> dict[str, str]:
        """The identifier of each annotation in `group` ("aps" or "rewards"), by the name that the model gave it."""
        annotations = self._index.annotations.get(group, {})
        return {key if annotation.alias is None else annotation.alias: key for key, annotation in annotations.items()}

    def get_rewards(self, identifier: str) -> dict[str, Array]:
        """The values of a reward structure, for each of "states", "choices" and "branches" that it applies to."""
        annotation = self._index.annotations["rewards"][identifier]
        _require_doubles("rewards", annotation.type)
        system = self.system
        counts = {"states": system.state_count, "choices": system.choice_count, "branches": system.branch_count}
        return {
            entity: self.get_array(f"annotations/rewards/{identifier}/{entity}/values.bin", "<f8", count)
            for entity, count in counts.items()
            if entity in annotation.applies_to
        }

    def get_choice_labels(self) -> tuple[list[str], Array] | None:
        """The action labels and the index of each choice's label, if the archive has them."""
        text = self._members.get("actions/choices/strings.bin")
        if text is None or "actions/choices/values.bin" not in self._members:
            return None
        count = self.system.action_count
        offsets = self.get_offsets("actions/choices/string-mapping.bin", count, len(text))
        labels = [text[begin:end].decode(errors="replace") for begin, end in pairwise(offsets.tolist())]
        return labels, self.get_indices("actions/choices/values.bin", "<u4", self.system.choice_count, count)

    @cached_property
    def variables(self) -> dict[str, Array]:
        """Each variable's value in each state. Empty unless all states have the same integer or Boolean variables."""
        valuations = self._index.valuations.get("states")
        if valuations is None or len(valuations.classes) != 1:
            return {}
        fields = valuations.classes[0].variables
        widths = [_count_bits(field) for field in fields]
        if 0 in widths:
            return {}
        count = self.system.state_count
        packed = self.get_array("valuations/states/valuations.bin", "u1", count * -(-sum(widths) // 8))
        bytes_by_position = np.ascontiguousarray(packed.reshape(count, -1).T)
        variables = {}
        for field, width, end in zip(fields, widths, np.cumsum(widths).tolist(), strict=True):
            if field.type is not None:
                values = np.zeros(count, np.int64)
                for bit in range(end - width, end):
                    values |= (bytes_by_position[bit // 8] >> bit % 8 & 1).astype(np.int64) << bit - (end - width)
                if field.type.type == "int":
                    values = values << 64 - width >> 64 - width  # Sign extension.
                variables[field.name] = np.minimum(values, 1) if field.type.type == "bool" else values + field.offset
        return variables


def _parse_index(content: bytes) -> _ArchiveIndex:
    index = msgspec.json.decode(content, type=_ArchiveIndex)
    system = index.transition_system
    if index.format_version != 1:
        raise InputError(f"its UMB format-version is {index.format_version}, but tiderl reads version 1.")
    if system.time != "discrete":
        raise InputError("it is a continuous-time model, but tiderl reads only DTMCs, MDPs and POMDPs.")
    if system.player_count > 1:
        raise InputError(f"it is a game of {system.player_count} players, but tiderl plans for one.")
    if system.observations_apply_to != "states" or system.observation_probability_type:
        raise InputError("its observations are not a function of the state, which is not supported.")
    _require_doubles("probabilities", system.branch_probability_type)
    require_size(system.state_count, 1)
    limits.require_within("choices", system.choice_count, limits.PAIRS)
    limits.require_within("outcomes", system.branch_count, limits.OUTCOMES)
    limits.require_within("actions", system.action_count, limits.STATES)
    return index


def _require_doubles(kind: str, value_type: _ValueType | None) -> None:
    if value_type is None or value_type.type != "double":
        found = "missing" if value_type is None else f"of type {quote_name(value_type.type)}"
        raise InputError(f'its {kind} are {found}. Export the model with the value type "double".')


def _count_bits(field: _Variable) -> int:
    """The width of a bit field, or 0 if its type is not supported."""
    if field.type is None:
        return max(field.padding, 0)
    if field.is_optional or field.type.type not in _DEFAULT_BIT_COUNTS:
        return 0
    width = field.type.size or _DEFAULT_BIT_COUNTS[field.type.type]
    return width if 0 < width <= 64 else 0
