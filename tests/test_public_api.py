import pkgutil
import re
from pathlib import Path

import pytest

import tiderl as td

# The import paths that the manual of version 0.2.0 shows.
RELEASED_PATHS = """
    api.simulate _base.results.Result core.chains.cyclic_limit core.learner.Schedule core.policy.agent.Agent
    core.policy.graph.GraphPolicy core.policy.policy.TablePolicy core.policy.vectors.VectorPolicy
    data.fitting.fitted.FittedModel data.log.Log data.rollout.Rollout offline.assessment.Assessment
    offline.presentation.findings.Findings performative.advice.Advice performative.advice.advise
    performative.best_response.BestResponse performative.best_response.best_response performative.live.Update
    performative.loop.Retraining performative.optimum.result.Optimum performative.schedules
    performative.solvers.own.Estimate performative.solvers.own.Learner performative.stable.StablePoint
    performative.stable.stable_point performative.theory performative.weekly.holdings.Holdings periodic.gap.gap_bound
    periodic.learn.LearnResult periodic.limit.PasqlLimit periodic.pasql_result.PasqlResult
    periodic.periodic_mdp.solve_periodic periodic.plan.Plan periodic.plan.plan_periods periodic.upper_bound.upper_bound
    studies.report.report studies.store.Results studies.store.load_results studies.sweep.sweep
"""


@pytest.mark.parametrize("path", RELEASED_PATHS.split())
def test_a_released_path_is_where_its_object_is_defined(path):
    path = f"tiderl.{path}"
    value = pkgutil.resolve_name(path)
    assert getattr(value, "__module__", path).startswith(path.rpartition(".")[0])
    if isinstance(value, type):
        assert getattr(td, value.__name__) is value


def test_the_api_reference_lists_every_export_by_its_short_name():
    page = (Path(__file__).parents[1] / "docs" / "api.md").read_text("utf-8")
    documented = set(re.findall(r"^::: tiderl\.(\S+)", page, re.MULTILINE))
    assert documented == set(td.__all__) - {"__version__"}
    assert all(getattr(td, name) for name in documented)
