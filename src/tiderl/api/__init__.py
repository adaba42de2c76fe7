"""The public verbs. Each resolves its sources and names once, and then calls the part that does the work."""

lazy from tiderl.api.assessment import assess
lazy from tiderl.api.assignment import assign
lazy from tiderl.api.evaluation import evaluate, occupancy, rollout, simulate
lazy from tiderl.api.fitting import fit
lazy from tiderl.api.learning import learn, pasql, pasql_limit
lazy from tiderl.api.live import Retrainer
lazy from tiderl.api.planning import plan
lazy from tiderl.api.shifting import advise, best_response, optimum, resolve_retrain_settings, retrain, stable_point
lazy from tiderl.api.sources import load, load_policy, load_world, save, to_gymnasium

__all__ = [
    "Retrainer",
    "advise",
    "assess",
    "assign",
    "best_response",
    "evaluate",
    "fit",
    "learn",
    "load",
    "load_policy",
    "load_world",
    "occupancy",
    "optimum",
    "pasql",
    "pasql_limit",
    "plan",
    "resolve_retrain_settings",
    "retrain",
    "rollout",
    "save",
    "simulate",
    "stable_point",
    "to_gymnasium",
]
