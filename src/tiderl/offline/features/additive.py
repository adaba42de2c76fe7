"""A fitted function of the columns and the action, as a sum of products of lookup tables."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tiderl._base.arrays import Array

SHARED = -1  # the action of a term that applies to every action


class ProductTerm(NamedTuple):
    """The product over k of `tables[k][bin of columns[k]]`, added to the prediction for `action`."""

    action: int
    columns: tuple[int, ...]
    tables: tuple[Array, ...]


class AdditiveModel(NamedTuple):
    """f(x, a) = intercepts[a] + the sum of the terms of action a and of the shared terms."""

    intercepts: Array
    terms: tuple[ProductTerm, ...] = ()

    @property
    def columns(self) -> set[int]:
        return {column for term in self.terms for column in term.columns}

    def predict_values(self, bins: Array) -> Array:
        """Evaluate f on `bins[column, row]`, as `[action, row]`."""
        sums = np.zeros((len(self.intercepts) + 1, bins.shape[1]), np.float32)
        for term in self.terms:
            sums[term.action] += multiply_tables(term.columns, term.tables, bins)
        return sums[:-1] + sums[SHARED] + self.intercepts[:, None].astype(np.float32)


def multiply_tables(columns: Iterable[int], tables: Iterable[Array], bins: Array) -> Array:
    """Evaluate a product of lookup tables on `bins[column, row]`."""
    product = None
    for column, table in zip(columns, tables, strict=True):
        values = table.take(bins[column], mode="clip")  # the default mode buffers the result, which is slower
        product = values if product is None else np.multiply(product, values, out=product)
    return np.ones(bins.shape[1], np.float32) if product is None else product
