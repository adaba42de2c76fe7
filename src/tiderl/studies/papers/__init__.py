"""The two papers and our own comparison as study files, and the checks of the papers' claims."""

from importlib import resources
from pathlib import Path

from tiderl._base.errors import InputError, require_choice
from tiderl._base.files import prefix_errors, read_text, write_text
from tiderl.studies.runs import compute_digest
from tiderl.studies.study import PAPERS

# Of the copies that earlier releases wrote, which may be replaced.
_RELEASED_DIGESTS = ("b0ba6e5bd2a731ff", "490b8b27bc1d7544", "16b4bc325545d7c2", "c4518d9d662c524e")


def copy_study(paper: str, directory: Path) -> Path:
    """Copy a paper's study file to `directory`, unless an edited copy is there."""
    require_choice("study", paper, (*PAPERS, "optimum"))
    text = resources.files(__name__).joinpath(f"{paper}.toml").read_text("utf-8")
    copy = directory / f"{paper}.toml"
    with prefix_errors(copy):
        directory.mkdir(parents=True, exist_ok=True)
        existing = read_text(copy) if copy.exists() or copy.is_symlink() else text
        if existing != text and compute_digest(existing.encode())[:16] not in _RELEASED_DIGESTS:
            raise InputError(
                "this copy has been edited, or is not ours. Run it with tiderl sweep, or choose another directory."
            )
    write_text(copy, text)
    return copy
