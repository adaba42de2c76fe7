"""Tabular reinforcement learning in worlds that shift in response to the policy, or that hide their state."""

from tiderl._version import __version__
lazy import tiderl.examples as examples
lazy from tiderl._base.errors import ConvergenceError, InputError
lazy from tiderl._base.results import Result
lazy from tiderl.api import (
    Retrainer,
    advise,
    assess,
    assign,
    best_response,
    evaluate,
    fit,
    learn,
    load,
    load_policy,
    load_world,
    occupancy,
    optimum,
    pasql,
    pasql_limit,
    plan,
    retrain,
    rollout,
    save,
    simulate,
    stable_point,
    to_gymnasium,
)
lazy from tiderl.api.evaluation import EvaluationResult
lazy from tiderl.core.learner import Schedule
lazy from tiderl.core.model.exploration import Outcome
lazy from tiderl.core.model.model import Model
lazy from tiderl.core.policy.agent import Agent
lazy from tiderl.core.policy.graph import GraphPolicy
lazy from tiderl.core.policy.memory import Memory
lazy from tiderl.core.policy.policy import Policy, TablePolicy
lazy from tiderl.core.policy.rule_list import RulePolicy
lazy from tiderl.core.policy.vectors import VectorPolicy
lazy from tiderl.data.fitting.fitted import FittedModel
lazy from tiderl.data.log import Log
lazy from tiderl.data.rollout import Rollout
lazy from tiderl.io.tables.logs import read_log
lazy from tiderl.offline.assessment import Assessment
lazy from tiderl.offline.features.explanation import FeatureExplanation
lazy from tiderl.offline.features.policy import FeaturePolicy
lazy from tiderl.offline.presentation.findings import Findings
lazy from tiderl.performative import schedules, theory
lazy from tiderl.performative.advice import Advice
lazy from tiderl.performative.best_response import BestResponse
lazy from tiderl.performative.diagnosis.convergence import ConvergenceStatus
lazy from tiderl.performative.live import Update
lazy from tiderl.performative.loop import Retraining
lazy from tiderl.performative.optimum.result import Optimum
lazy from tiderl.performative.solvers.own import Estimate, Learner
lazy from tiderl.performative.stable import StablePoint
lazy from tiderl.performative.weekly.holdings import Holdings
lazy from tiderl.performative.world import World, gradual
lazy from tiderl.periodic import gap
lazy from tiderl.periodic.learn import LearnResult
lazy from tiderl.periodic.limit import PasqlLimit
lazy from tiderl.periodic.pasql_result import PasqlResult
lazy from tiderl.periodic.plan import Plan, plan_periods
lazy from tiderl.periodic.upper_bound import upper_bound
lazy from tiderl.planning.constraints import ConstraintResult
lazy from tiderl.studies.report import report
lazy from tiderl.studies.store import Results, load_results
lazy from tiderl.studies.sweep import sweep

__all__ = [
    "Advice",
    "Agent",
    "Assessment",
    "BestResponse",
    "ConstraintResult",
    "ConvergenceError",
    "ConvergenceStatus",
    "Estimate",
    "EvaluationResult",
    "FeatureExplanation",
    "FeaturePolicy",
    "Findings",
    "FittedModel",
    "GraphPolicy",
    "Holdings",
    "InputError",
    "LearnResult",
    "Learner",
    "Log",
    "Memory",
    "Model",
    "Optimum",
    "Outcome",
    "PasqlLimit",
    "PasqlResult",
    "Plan",
    "Policy",
    "Result",
    "Results",
    "Retrainer",
    "Retraining",
    "Rollout",
    "RulePolicy",
    "Schedule",
    "StablePoint",
    "TablePolicy",
    "Update",
    "VectorPolicy",
    "World",
    "__version__",
    "advise",
    "assess",
    "assign",
    "best_response",
    "evaluate",
    "examples",
    "fit",
    "gap",
    "gradual",
    "learn",
    "load",
    "load_policy",
    "load_results",
    "load_world",
    "occupancy",
    "optimum",
    "pasql",
    "pasql_limit",
    "plan",
    "plan_periods",
    "read_log",
    "report",
    "retrain",
    "rollout",
    "save",
    "schedules",
    "simulate",
    "stable_point",
    "sweep",
    "theory",
    "to_gymnasium",
    "upper_bound",
]
