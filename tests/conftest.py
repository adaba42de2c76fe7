import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from tiderl.cli import main

os.environ["MPLBACKEND"] = "agg"
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared_models():
    directory = Path(__file__).parents[2] / "shared" / "models"
    if not directory.is_dir():
        pytest.skip("the public model files are not beside this checkout")
    return directory


@pytest.fixture
def tiderl(tmp_path, monkeypatch, capfd):
    """Run a command in an empty directory. Returns its JSON, or its message if it is meant to fail."""
    monkeypatch.chdir(tmp_path)

    def run(command, status=0):
        monkeypatch.setattr(sys, "argv", ["tiderl", *command.split(), "--json"])
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capfd.readouterr()
        assert stop.value.code == status, err
        return err if status else json.loads(out)

    return run


@pytest.fixture(scope="session")
def sarsop():
    """The directory of SARSOP's programs."""
    actual = shutil.which("pomdpsol", path=os.environ.get("SARSOP"))
    if actual is None:
        pytest.skip("SARSOP is not on PATH, nor in the directory that SARSOP names")
    return Path(actual).parent
