"""Load and save policies, in the format that the file's suffix names."""

from pathlib import Path

from tiderl._base.errors import InputError
from tiderl._base.files import FilePath, prefix_errors, read_bytes, read_text, write_text
from tiderl.core.model.model import Model
from tiderl.core.policy.policy import Policy
from tiderl.io.policies import pomdp_solve, sarsop
from tiderl.io.policies.exports import format_dot, format_policy_csv, format_sql
from tiderl.io.policies.native import decode_policy, encode_policy

_WRITERS = {
    ".json": encode_policy,
    ".csv": format_policy_csv,
    ".dot": format_dot,
    ".gv": format_dot,
    ".sql": format_sql,
}
_WRITERS_WITH_MODEL = {
    ".policy": sarsop.format_sarsop,
    ".alpha": pomdp_solve.format_alpha,
    ".pg": pomdp_solve.format_graph,
}


def save_policy(policy: Policy, path: FilePath, model: Model | None = None) -> None:
    """Write a policy. Other solvers' formats need the model, which a policy from `plan` carries."""
    suffix = Path(path).suffix.lower()
    with prefix_errors(path):
        if not isinstance(policy, Policy):
            raise InputError(f"expected a Policy to save, but got {type(policy).__name__}.")
        if suffix in _WRITERS:
            text = _WRITERS[suffix](policy)
        elif suffix in _WRITERS_WITH_MODEL:
            model = _require_model(model or policy.model)
            text = _WRITERS_WITH_MODEL[suffix](policy.fitted(model), model)
        else:
            raise InputError(f"a policy's file name must end in one of {', '.join(_WRITERS | _WRITERS_WITH_MODEL)}.")
    write_text(path, text)


def load_policy(path: FilePath, model: Model | None = None) -> Policy:
    """Read the native JSON, or another solver's file, which needs `model`."""
    suffix = Path(path).suffix.lower()
    with prefix_errors(path):
        if suffix in _WRITERS and suffix != ".json":
            raise InputError("this format is only an export. Save the policy as .json to load it again.")
        if suffix == ".policy":
            return sarsop.read_sarsop(read_bytes(path), _require_model(model))
        if suffix == ".alpha":
            return pomdp_solve.read_alpha(read_text(path), _require_model(model))
        if suffix == ".pg":
            return pomdp_solve.read_graph(read_text(path), _require_model(model))
        return decode_policy(read_text(path))


def _require_model(model: Model | None) -> Model:
    if model is None:
        raise InputError("this format holds only numbers, so it needs its model. Give model=..., or --model.")
    return model
