import os
import time

import pytest

from tiderl._base.errors import InputError
from tiderl._base.parallel import map_seeds


@pytest.mark.parametrize(("workers", "processes"), [(1, False), (2, False), (2, True)])
def test_results_come_in_the_order_of_the_seeds(workers, processes, tmp_path, monkeypatch):
    def run(seed, report):
        report(0)
        time.sleep(0.05 if seed == 3 else 0)
        report(1)
        return seed, os.getcwd()  # noqa: PTH109

    monkeypatch.chdir(tmp_path)
    fractions = []
    assert map_seeds(run, [3, 1, 2], workers, fractions.append, processes) == [(s, str(tmp_path)) for s in (3, 1, 2)]
    assert fractions == sorted(fractions)
    assert fractions[-1] == 1


@pytest.mark.parametrize("processes", [False, True])
def test_an_error_ends_the_other_runs(processes):
    def run(seed, report):
        while seed == 0:
            report(0)
            time.sleep(0.01)
        raise InputError("the second run failed")

    with pytest.raises(InputError, match="second run"):
        map_seeds(run, range(2), 2, processes=processes)
