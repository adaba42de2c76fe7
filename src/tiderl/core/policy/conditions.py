"""SQL conditions on a table's rows. SQLGlot parses them and Polars evaluates the syntax tree, so no code is run."""

import operator
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import polars as pl
import sqlglot
from sqlglot import exp

from tiderl._base.arrays import Array
from tiderl._base.errors import InputError, quote_name
from tiderl.core.model.spaces import Names
from tiderl.core.policy import frames, sql

_MAX_LENGTH = 100_000
_MAX_DEPTH = 100
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    exp.EQ: operator.eq,
    exp.NEQ: operator.ne,
    exp.LT: operator.lt,
    exp.LTE: operator.le,
    exp.GT: operator.gt,
    exp.GTE: operator.ge,
}
_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    exp.Add: operator.add,
    exp.Sub: operator.sub,
    exp.Mul: operator.mul,
    exp.Div: lambda numerator, denominator: numerator / denominator.replace(0, None),
}
_SUPPORTED_NODES = frozenset(
    {*_COMPARISONS, *_ARITHMETIC, exp.And, exp.Or, exp.Not, exp.Paren, exp.In, exp.Between, exp.Is, exp.Like}
    | {exp.Column, exp.Identifier, exp.Literal, exp.Boolean, exp.Null, exp.Neg}
    | {exp.Abs, exp.Lower, exp.Upper, exp.Trim, exp.Coalesce}
)
_SUPPORTED_SYNTAX = (
    "columns, literals, comparisons, AND, OR, NOT, IN, BETWEEN, IS NULL, LIKE with % at either end, + - * /, "
    "ABS, LOWER, UPPER, TRIM and COALESCE"
)


class RowCondition:
    """A Boolean SQL expression. As in a WHERE clause, it does not hold where its value is NULL.

    Attributes:
        text: The expression as it was written.
        columns: The columns that it names.

    Examples:
        >>> RowCondition("age < 30").evaluate(pl.DataFrame({"age": [25, 30, None]})).tolist()
        [True, False, False]
    """

    def __init__(self, text: str) -> None:
        self.text = text
        self._tree = _parse_expression(text)
        self.columns: Names = tuple(dict.fromkeys(node.name for node in self._tree.find_all(exp.Column, bfs=False)))

    def evaluate(self, frame: pl.DataFrame) -> Array:
        """Return whether the condition holds, for each row of `frame`."""
        try:
            result = _evaluate_boolean(self._tree, frames.select_columns(frame, self.columns))
        except (InputError, pl.exceptions.PolarsError) as error:
            raise InputError(f"the condition {quote_name(self.text)}: {str(error).splitlines()[0]}") from None
        return np.broadcast_to(result.fill_null(False).to_numpy(), frame.height)

    def to_sql(self) -> str:
        """Return an expression over `sql.ROW_ALIAS` that means the same in SQLite, DuckDB and PostgreSQL."""
        tree = exp.Paren(this=self._tree.copy())
        for node in reversed(list(tree.dfs())):  # children before their parents
            if (text := _rewrite_node(node)) is not None:
                node.replace(exp.Var(this=text))
        return tree.sql(comments=False)


@lru_cache(maxsize=1024)
def parse_condition(text: str) -> RowCondition:
    """Return the cached `RowCondition` of `text`."""
    return RowCondition(text)


def _parse_expression(text: str) -> exp.Expr:
    prefix = f"the condition {quote_name(text)}"
    if len(text) > _MAX_LENGTH:
        raise InputError(f"{prefix} has {len(text):,} characters, above the limit of {_MAX_LENGTH:,}.")
    try:
        [tree] = sqlglot.Dialect().parse_into(exp.Condition, text)
    except sqlglot.errors.SqlglotError, RecursionError, ValueError:
        tree = None
    if tree is None:
        raise InputError(f"{prefix} is not one SQL expression, such as: age < 30 AND region = 'north'.")
    tree = tree.transform(lambda node: node.this if _is_date_literal(node) else node)
    for node in tree.walk():
        if not _is_supported(node):
            raise InputError(f"{prefix} uses {quote_name(node.sql())}. A condition may use {_SUPPORTED_SYNTAX}.")
        if node.depth > _MAX_DEPTH:
            raise InputError(f"{prefix} is nested more than {_MAX_DEPTH} deep. Use IN for a list of values.")
    return tree


def _is_date_literal(node: exp.Expr) -> bool:
    return isinstance(node, exp.Cast) and node.this.is_string and node.to.is_type(*exp.DataType.TEMPORAL_TYPES)


def _is_supported(node: exp.Expr) -> bool:
    match node:
        case exp.Column():
            return not node.table
        case exp.Like():
            return node.expression.is_string and not {"%", "_"} & set(node.expression.name.strip("%"))
        case exp.Is():
            return isinstance(node.expression, exp.Null | exp.Boolean)
        case exp.In():
            items = node.expressions
            return bool(items) and (all(item.is_string for item in items) or all(item.is_number for item in items))
        case exp.Between():
            return not node.args.get("symmetric")
        case exp.Trim():
            return not node.expression and not node.args.get("position")
    return type(node) in _SUPPORTED_NODES


def _evaluate_node(node: Any, frame: pl.DataFrame) -> pl.Series:
    """Return a value for each row, or a single value if `node` is constant."""
    match node:
        case exp.Column():
            return _normalize_dtype(frame[node.name])
        case exp.Literal() | exp.Boolean() | exp.Null():
            return _build_literals([node])
        case exp.Paren():
            return _evaluate_node(node.this, frame)
        case exp.Not():
            return ~_evaluate_boolean(node.this, frame)
        case exp.And():
            return _evaluate_boolean(node.left, frame) & _evaluate_boolean(node.right, frame)
        case exp.Or():
            return _evaluate_boolean(node.left, frame) | _evaluate_boolean(node.right, frame)
        case exp.Between():
            return _evaluate_node(exp.and_(node.this >= node.args["low"], node.this <= node.args["high"]), frame)
        case exp.In() | exp.Is() | exp.Like():
            result = _evaluate_predicate(node, _evaluate_node(node.this, frame))
            return ~result if node.args.get("negate") else result
        case exp.Neg() | exp.Abs():
            numbers = frames.parse_numbers(_evaluate_node(node.this, frame))
            return -numbers if isinstance(node, exp.Neg) else numbers.abs()
        case exp.Lower() | exp.Upper() | exp.Trim():
            texts = _evaluate_node(node.this, frame).cast(pl.String).str
            if isinstance(node, exp.Trim):
                return texts.strip_chars(" ")
            return texts.to_lowercase() if isinstance(node, exp.Lower) else texts.to_uppercase()
        case exp.Coalesce():
            result = _evaluate_node(node.this, frame)
            for argument in node.expressions:
                result, alternative = _unify_dtypes(result, _evaluate_node(argument, frame))
                result = result.fill_null(alternative)
            return result
    left, right = _evaluate_node(node.left, frame), _evaluate_node(node.right, frame)
    if type(node) in _ARITHMETIC:
        return _ARITHMETIC[type(node)](frames.parse_numbers(left), frames.parse_numbers(right))
    return _COMPARISONS[type(node)](*_unify_dtypes(left, right))


def _evaluate_boolean(node: exp.Expr, frame: pl.DataFrame) -> pl.Series:
    values = _evaluate_node(node, frame)
    return values if values.dtype == pl.Boolean else frames.parse_numbers(values) != 0


def _evaluate_predicate(node: exp.In | exp.Is | exp.Like, values: pl.Series) -> pl.Series:
    if isinstance(node, exp.In):
        values, items = _unify_dtypes(values, _build_literals(node.expressions))
        return values.is_in(items.implode())
    if isinstance(node, exp.Like):
        pattern = node.expression.name
        regex = ".*".join(map(pl.escape_regex, pattern.split("%")))
        return values.cast(pl.String).str.contains(f"(?s)^{regex}$")
    if isinstance(node.expression, exp.Null):
        return values.is_null()
    return (frames.parse_numbers(values) != 0).eq_missing(node.expression.this)


def _build_literals(nodes: list[exp.Expr]) -> pl.Series:
    values = [node.to_py() for node in nodes]
    return pl.Series([value if isinstance(value, str | int | None) else float(value) for value in values], strict=False)


def _normalize_dtype(column: pl.Series) -> pl.Series:
    if column.dtype in (pl.Categorical, pl.Enum):
        return column.cast(pl.String)
    return column.fill_nan(None) if column.dtype.is_float() else column


def _unify_dtypes(left: pl.Series, right: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Cast two operands to one type. Text is parsed as the other operand's type, as databases do for literals."""
    if left.dtype == right.dtype:
        return left, right
    if pl.Null in (left.dtype, right.dtype):
        return (left.cast(right.dtype), right) if left.dtype == pl.Null else (left, right.cast(left.dtype))
    parse = _parse_datetimes if left.dtype.is_temporal() or right.dtype.is_temporal() else frames.parse_numbers
    return parse(left), parse(right)


def _parse_datetimes(column: pl.Series) -> pl.Series:
    if column.dtype in (pl.Date, pl.Datetime):
        return column.cast(pl.Datetime("us"))
    texts = column.cast(pl.String).str.replace("T", " ").str.replace(r"^(\d{4}-\d\d-\d\d)$", "$1 00:00:00")
    datetimes = texts.str.to_datetime("%Y-%m-%d %H:%M:%S%.f", time_unit="us", strict=False)
    frames.require_parsed(column, column.is_not_null() & datetimes.is_null(), "a date such as '2027-01-31'")
    return datetimes


def _rewrite_node(node: Any) -> str | None:
    """Return portable SQL for a node on which the databases disagree, or None."""
    match node:
        case exp.Column():
            return sql.format_column(node.name)
        case exp.Div():  # SQLite and PostgreSQL truncate the quotient of integers
            return f"(CAST({_format_node(node.left)} AS DOUBLE PRECISION) / NULLIF({_format_node(node.right)}, 0))"
        # A flag may be stored as a Boolean or as a number, and PostgreSQL does not compare the two.
        case exp.EQ(this=exp.Var(), expression=exp.Boolean(this=value)):
            return f"(LOWER(CAST({node.this.name} AS TEXT)) IN ('{str(value).lower()}', '{value:d}', '{value:d}.0'))"
        case exp.EQ(this=exp.Var(), expression=exp.Literal(this="0" | "1" as digit, is_string=False)):
            return f"({sql.format_numeric_key(node.this.name)} = '{digit}')"
        case exp.Like():  # SQLite's LIKE ignores case
            return f"({'NOT ' * bool(node.args.get('negate'))}{_rewrite_like(node)})"
    return None


def _rewrite_like(node: exp.Like) -> str:
    value = f"CAST({_format_node(node.this)} AS TEXT)"
    pattern = node.expression.name
    substring = pattern.strip("%")
    literal = sql.quote_text(substring)
    if pattern.startswith("%") and pattern.endswith("%") and substring:
        return f"REPLACE({value}, {literal}, '') <> {value}"
    if pattern.endswith("%"):
        return f"SUBSTR({value}, 1, {len(substring)}) = {literal}"
    if pattern.startswith("%"):
        return f"SUBSTR({value}, LENGTH({value}) - {len(substring) - 1}) = {literal}"
    return f"{value} = {literal}"


def _format_node(node: exp.Expr) -> str:
    return node.sql(comments=False)
