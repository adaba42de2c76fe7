"""The roles of a log's columns, and the headings by which they are found."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

from tiderl._base.errors import InputError, describe_unknown_name, format_names, quote_name
from tiderl.core.model.spaces import Names
from tiderl.io.tables.headers import build_missing_column_error, find_column, normalize_heading

ColumnsLike = Mapping[str, str | Sequence[str] | None]

# These headings may mean something else, such as a day of the week, so they count only if their cells look like times.
AMBIGUOUS_TIMES = ("week", "day", "period", "month")
ROLES = {
    "state": ("observation", "obs", "states", "observations"),
    "action": ("actions", "act"),
    "reward": ("rewards", "rew"),
    "cost": ("costs",),
    "next_state": ("next_observation", "next_obs", "next_states", "next_observations", "new_obs", "obs_next"),
    "episode": (
        *("episode_id", "episodes", "episode_index", "eps_id", "trajectory", "trajectory_id", "traj_id"),
        *("env_id", "env_index", "env", "session_id", "customer_id", "customer", "user_id", "patient_id"),
    ),
    "step": ("timestep", "step_id", "step_index", "step_number"),
    "time": ("timestamp", "datetime", "date", "t", "ts", "event_time", "event_date", "created_at", *AMBIGUOUS_TIMES),
    "terminated": ("terminal", "is_terminal", "terminals", "terminations", "terminateds", "done", "dones"),
    "truncated": ("timeout", "timeouts", "truncations", "truncateds", "episode_terminals", "TimeLimit.truncated"),
    "is_last": (),
    "deployment": (),
    "propensity": ("propensity_score", "pscore", "action_prob"),
    "holdout": (),
    "features": ("feature",),  # It is never found by its heading.
}
_VECTOR_ROLES = ("state", "next_state", "action")
_EXCLUSIVE_ROLES = {"reward": "cost", "cost": "reward", "step": "time", "time": "step"}
_ASSIGNMENT_ROLES = ("action", "propensity", "holdout", "deployment")  # the columns that `assign` adds
_OUTCOME_ROLES = ("action", "reward", "cost", "next_state", "terminated", "truncated", "is_last")


def normalize_columns(given: ColumnsLike | None) -> dict[str, Names]:
    """Map each role to the user's headings. An empty tuple means that no column has the role.

    >>> normalize_columns({"observation": ["plan", "tenure"], "time": None})
    {'state': ('plan', 'tenure'), 'time': ()}
    """
    if not isinstance(given, Mapping | None):
        raise InputError('columns must map roles to your headings, as in {"state": "segment"}.')
    roles = {normalize_heading(alias): role for role, aliases in ROLES.items() for alias in (role, *aliases)}
    columns = {}
    for name, value in (given or {}).items():
        if normalize_heading(name) not in roles:
            raise InputError(describe_unknown_name("column role", name, ROLES))
        role = roles[normalize_heading(name)]
        headings = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
        columns[role] = tuple(str(heading) for heading in headings if heading is not None and str(heading))
        if len(columns[role]) > 1 and role not in (*_VECTOR_ROLES, "episode", "features"):
            raise InputError(f"the {role} is one column, not {format_names(columns[role])}.")
    for role, alternative in _EXCLUSIVE_ROLES.items():
        if columns.get(role) and columns.get(alternative):
            raise InputError(f"give a column for the {role} or for the {alternative}, but not both.")
    return columns


def merge_columns(stored: Mapping[str, Names], given: Mapping[str, Names]) -> dict[str, Names]:
    excluded = {_EXCLUSIVE_ROLES.get(role) for role, headings in given.items() if headings}
    return {role: headings for role, headings in stored.items() if role not in excluded} | dict(given)


def list_expected_headings(columns: Mapping[str, Names]) -> set[str]:
    defaults = (alias for role, aliases in ROLES.items() for alias in (role, *aliases))
    return {normalize_heading(heading) for headings in (defaults, *columns.values()) for heading in headings}


def find_roles(
    header: Sequence[str], columns: Mapping[str, Names], given: Collection[str], requires_state: bool
) -> dict[str, list[int]]:
    """Return the column indices of each role that has any.

    Args:
        columns: The stored and the given headings. A stored one that is missing gives way to a default one.
        given: The roles whose headings were given for this log.
    """
    is_assignment = set(_ASSIGNMENT_ROLES) <= set(header)
    indices: dict[str, list[int]] = {}
    for role, headings in columns.items():
        if role == "features":
            continue
        found = [find_column(header, [heading]) for heading in headings]
        is_replaceable = role not in given and len(headings) <= 1
        if None not in found:
            indices[role] = [index for index in found if index is not None]
        elif not (is_replaceable and (role in ("propensity", "holdout") or _find_default(header, role))):
            raise build_missing_column_error(header, headings[found.index(None)])
    taken = {index for found in indices.values() for index in found}
    free = ["" if index in taken else heading for index, heading in enumerate(header)]
    if is_assignment:
        roles = (role for role in _ASSIGNMENT_ROLES if role not in given and len(indices.get(role, ())) <= 1)
        indices |= {role: [header.index(role)] for role in roles}
    matches = _match_features(header, columns.get("features", ()))
    # A feature may well be called "state", and a named one "propensity_score".
    shadowed = {"state": matches.keys(), "propensity": {index for index, is_named in matches.items() if is_named}}
    for role in (role for role in ROLES if role != "features"):
        alternative = indices.get(_EXCLUSIVE_ROLES.get(role, ""))
        if role not in indices and not (alternative or (role == "step" and alternative == [])):
            indices[role] = [index for index in _find_default(free, role) if index not in shadowed.get(role, ())]
    if is_assignment and "episode" not in columns and not indices["episode"]:
        ids = [index for index, heading in enumerate(free) if re.search(r"(?i:^id|[\W_]id)$|[a-z]I[dD]$", heading)]
        indices["episode"] = ids[:1] if len(ids) == 1 else []
    if not (indices.get("step") or indices.get("time") or "step" in columns or "time" in columns):
        indices |= _find_clock_in_state(header, indices["state"])
    if not indices["next_state"] and "next_state" not in columns:
        found = [find_column(free, [f"next {header[index]}", f"{header[index]} next"]) for index in indices["state"]]
        indices["next_state"] = [] if None in found else [index for index in found if index is not None]
    indices = {role: found for role, found in indices.items() if found}
    _require_roles(header, indices, requires_state and not matches)
    if (
        "time" in indices
        and "time" not in columns
        and (date := find_column(free, ["date"])) not in (None, *indices["time"])
    ):
        indices["date"] = [date or 0]
    return indices | ({"features": _exclude_roles(header, matches, indices)} if matches else {})


def _find_default(header: Sequence[str], role: str) -> list[int]:
    """Find the column with one of a role's default headings, or the columns of a vector, such as obs_0 and obs_1."""
    names = (role, *ROLES[role])
    if (index := find_column(header, names)) is not None:
        return [index]
    for name in names if role in _VECTOR_ROLES else ():
        matches = [re.fullmatch(rf"{normalize_heading(name)}(\d+)", normalize_heading(heading)) for heading in header]
        elements = sorted((int(match[1]), index) for index, match in enumerate(matches) if match)
        if elements and elements[0][0] == 0:
            return [index for _, index in elements]
    return []


def _find_clock_in_state(header: Sequence[str], state_indices: Sequence[int]) -> dict[str, list[int]]:
    """A step or a time that is part of the state still orders the rows."""
    headings = [header[index] for index in state_indices if normalize_heading(header[index]) not in AMBIGUOUS_TIMES]
    for role in ("step", "time"):
        if found := _find_default(headings, role):
            return {role: [header.index(headings[found[0]])]}
    return {}


def _require_roles(header: Sequence[str], indices: Mapping[str, list[int]], requires_state: bool) -> None:
    if requires_state and "state" not in indices:
        remedy = "Name it with --column state=NAME, or name raw columns with --column features=NAME."
        raise build_missing_column_error(header, "state", remedy)
    for role in ("action", "cost" if "cost" in indices else "reward"):
        if role not in indices:
            raise build_missing_column_error(header, role, f"Name it with --column {role}=NAME.")
    state, next_state = ([header[index] for index in indices.get(role, ())] for role in ("state", "next_state"))
    if next_state and len(next_state) != len(state):
        raise InputError(
            f"the state has the columns {format_names(state) or 'none'}, so the next state needs as many, but has "
            f"{format_names(next_state)}."
        )


def _match_features(header: Sequence[str], patterns: Names) -> dict[int, bool]:
    """Map the index of each matching column to whether it is named in full, rather than by a pattern."""
    matches: dict[int, bool] = {}
    for pattern in patterns:
        is_literal = pattern in header or not set(pattern) & set("*?[")
        index = (
            header.index(pattern)
            if header.count(pattern) == 1
            else find_column(header, [pattern])
            if is_literal
            else None
        )
        if index is not None:
            found = {index: True}
        elif "," in pattern:
            found = _match_features(header, tuple(filter(None, map(str.strip, pattern.split(",")))))
        else:
            headings = (heading.strip().lower() for heading in header)
            found = {i: False for i, one in enumerate(headings) if one and fnmatchcase(one, pattern.lower())}
            # A column of vectors has been expanded into numbered ones.
            found |= {i: True for i, one in enumerate(header) if re.fullmatch(rf"{re.escape(pattern)}_\d+", one)}
        if not found:
            raise build_missing_column_error(header, pattern)
        matches |= {index: is_named or matches.get(index, False) for index, is_named in found.items()}
    return matches


def _exclude_roles(header: Sequence[str], matches: Mapping[int, bool], indices: Mapping[str, list[int]]) -> list[int]:
    """Drop the columns with other roles that a pattern matches, and refuse a named one that leaks the outcome."""
    roles = {index: role for role, found in indices.items() for index in found if role != "state"}
    outcomes = {normalize_heading(alias) for role in _OUTCOME_ROLES for alias in (role, *ROLES[role])}
    features = []
    for index, is_named in matches.items():
        if is_named and roles.get(index) in (*_OUTCOME_ROLES, "propensity"):
            raise InputError(f"{quote_name(header[index])} is the {roles[index]}, so it cannot be a feature.")
        is_outcome = normalize_heading(header[index]) in outcomes or re.match(
            r"(?i:next[\W_])|next[A-Z]", header[index]
        )
        if is_named or not (index in roles or is_outcome):
            features.append(index)
    if not features:
        raise InputError(
            f"features matches only columns with other roles: {format_names([header[i] for i in matches])}."
        )
    return features
