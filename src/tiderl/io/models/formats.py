"""Read and write models, in whichever format the file has."""

import codecs
from pathlib import Path
from typing import Any

from tiderl._base.errors import InputError, quote_name, require_choice, require_number
from tiderl._base.files import FilePath, prefix_errors, read_bytes, write_text
from tiderl.core.model.model import Model
lazy from tiderl.io.models.cassandra import read_cassandra
lazy from tiderl.io.models.cassandra_comment import restore_model
lazy from tiderl.io.models.cassandra_writer import format_cassandra
lazy from tiderl.io.models.native import read_native, write_native
lazy from tiderl.io.models.pomdpx import read_pomdpx
lazy from tiderl.io.models.transitions import SUFFIXES, format_transitions, read_transitions
lazy from tiderl.io.models.umb import read_umb


def read_model(path: FilePath, discount: float | None = None, **objective: Any) -> Model:
    """Read a model from a Cassandra, POMDPX, UMB or native file, or from a table of transitions.

    Args:
        path: UMB files and tables are recognised by their suffix, and the other formats by their content.
        discount: Overrides the file's discount, and is required if the file has none.
        **objective: For a UMB file: `goal`, `reward` and `costs`.
    """
    if discount is not None:
        require_number("discount", discount, 0, 1)
    with prefix_errors(path):
        suffix = Path(path).suffix.lower()
        if Path(path).name.lower().endswith((".umb", ".umb.gz", ".umb.xz")):
            for name in objective:
                require_choice("parameter of a UMB file called", name, ("goal", "reward", "costs"))
            return read_umb(path, discount, **objective)
        if suffix in (".prism", ".nm", ".pm", ".jani"):
            raise InputError("tiderl does not parse this modelling language. Export the model from Storm as .umb.")
        for name in objective:
            raise InputError(f"a model file has no parameter {quote_name(name)}.")
        if suffix not in (".pomdp", ".mdp", ".pomdpx", ".npz") and suffix in SUFFIXES:  # This avoids importing Polars.
            return read_transitions(path, discount)
        content = read_bytes(path)
        if content.startswith(b"PK\x03\x04"):
            return read_native(path, discount)
        if suffix == ".npz":
            raise InputError("this is not a NumPy archive.")
        if suffix == ".pomdpx" or content.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"<"):
            return read_pomdpx(content, discount)
        # Comments may be in any encoding. The parser rejects invalid bytes anywhere else.
        text = content.decode("utf-8-sig", "replace")
        return restore_model(read_cassandra(text, discount), text)


def write_model(model: Model, path: FilePath) -> list[str]:
    """Write a model as `.pomdp` or `.mdp` (Cassandra's format), `.npz` (native) or `.csv` (a table of transitions).

    Returns a warning for each part of the model that other tools will not see in the file, or that a table loses.
    """
    suffix = Path(path).suffix.lower()
    if suffix == ".npz":
        write_native(model, path)
        return []
    with prefix_errors(path):
        if suffix not in (".pomdp", ".mdp", ".csv"):
            raise InputError("a model's file name must end in .pomdp, .mdp, .npz or .csv.")
        text, warnings = format_transitions(model) if suffix == ".csv" else format_cassandra(model, suffix == ".mdp")
    write_text(path, text)
    return warnings
