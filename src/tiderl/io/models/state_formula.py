"""Evaluate a PRISM state formula, such as `"finished" & !"agree"` or `l=4 & ip=1`, on every state of a UMB archive."""

import ast
import operator
import re
from functools import reduce
from typing import Any

import numpy as np

from tiderl._base.arrays import Array
from tiderl._base.errors import InputError, describe_unknown_name, quote_name
from tiderl.io.models.umb_archive import UmbArchive

_PYTHON_TOKENS = frozendict({"&": " and ", "|": " or ", "!": " not ", "=": "==", "true": "1", "false": "0"})
_OPERATORS: frozendict[type, Any] = frozendict(
    {
        ast.And: np.logical_and,
        ast.Or: np.logical_or,
        ast.Not: np.logical_not,
        ast.USub: operator.neg,
        ast.Add: operator.add,
        ast.Sub: operator.sub,
        ast.Eq: operator.eq,
        ast.NotEq: operator.ne,
        ast.Lt: operator.lt,
        ast.LtE: operator.le,
        ast.Gt: operator.gt,
        ast.GtE: operator.ge,
    }
)


def find_satisfying_states(archive: UmbArchive, formula: str) -> Array:
    """A mask of the states that satisfy `formula`: a label, or a Boolean expression over labels and variables."""
    if formula in archive.list_annotations("aps"):
        return _get_operand(archive, formula, is_label=True)
    # Python's not, and, or have the same precedence as PRISM's !, &, |. The syntax tree is never executed.
    translated = re.sub(r'"[^"]*"|[!<>=]=|\w+|.', lambda token: _translate_token(token[0]), formula)
    try:
        values = _evaluate_node(archive, ast.parse(translated.strip(), mode="eval").body)
    except SyntaxError, RecursionError, MemoryError, OverflowError:
        raise InputError(
            f"cannot parse goal={quote_name(formula)}. Write a label, or combine labels, variables and integers "
            "with &, |, !, +, -, comparisons and parentheses."
        ) from None
    return np.broadcast_to(values, archive.system.state_count) != 0


def _translate_token(token: str) -> str:
    """Identifiers get a prefix, since a variable may be named like a Python keyword."""
    return _PYTHON_TOKENS.get(token, f"_{token}" if token.isidentifier() else token)


def _evaluate_node(archive: UmbArchive, node: ast.expr) -> Any:
    match node:
        case ast.Constant(int(number)):
            return number
        case ast.Constant(str(label)):
            return _get_operand(archive, label, is_label=True)
        case ast.Name(name):
            return _get_operand(archive, name[1:], is_label=name[1:] not in archive.variables)
        case ast.BoolOp(operation, operands):
            return reduce(_OPERATORS[type(operation)], (_evaluate_node(archive, operand) for operand in operands))
        case ast.UnaryOp(operation, operand) if type(operation) in _OPERATORS:
            return _OPERATORS[type(operation)](_evaluate_node(archive, operand) * 1)
        case ast.BinOp(left, operation, right) | ast.Compare(left, [operation], [right]):
            if type(operation) in _OPERATORS:
                return _OPERATORS[type(operation)](*(_evaluate_node(archive, side) * 1 for side in (left, right)))
    raise SyntaxError


def _get_operand(archive: UmbArchive, name: str, is_label: bool) -> Array:
    if not is_label:
        return archive.variables[name]
    labels = archive.list_annotations("aps")
    if name not in labels:
        hint = "" if archive.variables else " To use variables, export the model with state valuations."
        raise InputError(f"goal: {describe_unknown_name('label', name, [*labels, *archive.variables])}{hint}")
    return archive.get_state_mask(f"annotations/aps/{labels[name]}/states/values.bin")
