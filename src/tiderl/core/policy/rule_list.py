"""A policy as a decision list (Rivest, 1987)."""

from dataclasses import dataclass

import numpy as np
lazy import polars as pl

from tiderl._base.arrays import Array, make_read_only
from tiderl.core.model.spaces import Names, Spaces
from tiderl.core.policy import printing, sql
from tiderl.core.policy.columnar import ColumnPolicy
lazy from tiderl.core.policy.conditions import parse_condition


@dataclass(frozen=True, eq=False, repr=False)
class RulePolicy(ColumnPolicy):
    """An ordered list of rules. A row gets the probabilities of the first rule whose SQL condition holds.

    Attributes:
        conditions: The condition of every rule but the last, which applies to all remaining rows.
        table: The probabilities `[rule, action]`.

    Examples:
        >>> policy = RulePolicy(Spaces(("wait", "call"), (), True), ("age >= 60",), np.array([[0, 1], [0.9, 0.1]]))
        >>> print(policy)
        rule   condition   action
        1      age >= 60   call
        2      otherwise   wait 90%, call 10%
        >>> policy.distribution({"age": 71})
        {'wait': 0.0, 'call': 1.0}
    """

    _spaces: Spaces
    conditions: tuple[str, ...]
    table: Array

    def __post_init__(self) -> None:
        vars(self)["table"] = make_read_only(np.asarray(self.table, float))

    @property
    def spaces(self) -> Spaces:
        return self._spaces

    @property
    def rules(self) -> list[tuple[str, dict[str, float]]]:
        """Each rule's condition and its probability for each action. The last condition is "otherwise"."""
        distributions = [dict(zip(self.actions, row, strict=True)) for row in self.table.tolist()]
        return list(zip((*self.conditions, "otherwise"), distributions, strict=True))

    @property
    def input_columns(self) -> Names:
        return tuple(dict.fromkeys(name for text in self.conditions for name in parse_condition(text).columns))

    def match_rules(self, frame: pl.DataFrame) -> Array:
        """Return the index of the rule that applies to each row of `frame`."""
        indices = np.full(frame.height, len(self.conditions))
        for index, text in reversed(list(enumerate(self.conditions))):
            indices[parse_condition(text).evaluate(frame)] = index
        return indices

    def compute_probabilities(self, frame: pl.DataFrame, action_mask: Array) -> Array:
        return self.table[self.match_rules(frame)]

    def _build_sql_lookup(self) -> sql.SqlLookup:
        conditions = [parse_condition(text).to_sql() for text in self.conditions]
        keys = [[str(index)] for index in range(len(self.table))]
        return sql.SqlLookup([sql.format_first_match([*conditions, "TRUE"])], keys, self.table)

    def __str__(self) -> str:
        rows = [
            [str(number), condition, printing.format_distribution(distribution)]
            for number, (condition, distribution) in enumerate(self.rules, 1)
        ]
        return printing.format_table([["rule", "condition", "action"], *rows], {}) + self._format_forbidden()

    def __repr__(self) -> str:
        return f"Policy({len(self.table)} rule{'s' * (len(self.table) > 1)}, {len(self.actions)} actions)"
