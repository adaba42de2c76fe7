"""The `#@ tiderl` comment, which keeps what Cassandra's format cannot hold, and which other tools skip."""

import hashlib
import re

import msgspec
import numpy as np

from tiderl._base.errors import InputError
from tiderl.core.model.model import Model
from tiderl.core.model.spaces import Names, make_numbered_names
from tiderl.io.models.cassandra import KEYWORDS
from tiderl.io.models.native import COLUMNS, VERSION, assemble_model, build_header, get_outcome_columns, read_header

_PREFIX = "#@ tiderl "
_RESERVED = KEYWORDS | {"uniform", "identity", "reset", "reward", "cost"}


class _CommentContent(msgspec.Struct, omit_defaults=True):
    format_version: int
    header: msgspec.Raw
    first_observation: list[int] | None
    start: list[float] | None = None  # Only if the entries cannot express it.
    outcomes: dict[str, list[float]] | None = None  # Only if the entries describe an equivalent model.
    digest: str = ""


def make_valid_names(names: Names) -> Names:
    """The names, or numbers if the format does not allow one of them."""
    is_valid = all(re.fullmatch(r"[A-Za-z][\w-]*", name, re.ASCII) and name not in _RESERVED for name in names)
    return names if is_valid else make_numbered_names(len(names))


def format_comment(model: Model, body: str, with_start: bool, with_outcomes: bool) -> str:
    """The lines that follow a file's entries, from which `restore_model` gets the model back."""
    content = _CommentContent(
        format_version=VERSION,
        header=msgspec.Raw(msgspec.json.encode(build_header(model))),
        first_observation=None if model.first_observation is None else model.first_observation.tolist(),
        start=model.initial.tolist() if with_start else None,
    )
    if with_outcomes:
        content.outcomes = {name: column.astype(float).tolist() for name, column in get_outcome_columns(model).items()}
        content.digest = _compute_digest(body)
    explanation = "# The next line holds what this format cannot say. tiderl reads it, and other tools skip it."
    return f"{explanation}\n{_PREFIX}{msgspec.json.encode(content).decode()}\n"


def restore_model(model: Model, text: str) -> Model:
    """The model that was written, given the one that the entries of `text` describe."""
    match = re.search(f"^{_PREFIX}(.*)", text, re.MULTILINE)
    if not match:
        return model
    try:
        return _apply_comment(model, text, msgspec.json.decode(match[1], type=_CommentContent))
    except (msgspec.DecodeError, RecursionError, InputError) as error:
        line = text.count("\n", 0, match.start()) + 1
        remedy = "Delete this line to read the entries as they stand."
        raise InputError(f"line {line}: {str(error).rstrip('.')}. {remedy}") from None


def _apply_comment(model: Model, text: str, content: _CommentContent) -> Model:
    header = read_header(bytes(content.header), content.format_version)
    # Version 1 wrote costs as costs. They are now written as negative rewards.
    costs = model.costs or (header.costs and content.format_version > 1)
    header = msgspec.structs.replace(header, costs=costs)
    if content.outcomes is None:
        is_unedited = (
            make_valid_names(header.states) == model.states and make_valid_names(header.spaces.actions) == model.actions
        )
        is_unedited &= model.fully_observed or make_valid_names(header.spaces.observations) == model.observations
    else:
        is_unedited = content.digest == _compute_digest(text) and set(content.outcomes) == set(COLUMNS)
    if not is_unedited:
        raise InputError("the file has been edited since this comment was written.")
    start = model.initial[: len(header.states)]
    if content.start is not None and not re.search(r"\bstart\s*(\w+clude\s*)?:", re.sub("#.*", "", text)):
        start = np.array(content.start)
    columns = content.outcomes or get_outcome_columns(model.with_parts(costs=costs))
    return assemble_model(header, columns, start, content.first_observation, model.discount)


def _compute_digest(text: str) -> str:
    """A hash of the text without comments, whitespace and the discount."""
    return hashlib.sha256(" ".join(re.sub(r"#.*|^discount:.*", "", text, flags=re.M).split()).encode()).hexdigest()[:16]
