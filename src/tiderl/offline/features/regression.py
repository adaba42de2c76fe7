"""Sparse regression on binned columns and the action, which selects its own columns, thresholds and interactions."""

from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np
from scipy.special import expit

from tiderl._base.arrays import Array
from tiderl.offline.features.additive import SHARED, AdditiveModel, ProductTerm
from tiderl.offline.features.screening import Term, TrainingRows, propose_factors, screen_pairs
from tiderl.offline.features.selection import SubsetSearch
from tiderl.offline.features.settings import FeatureSettings

_MIN_GAIN = 3.0  # of the log posterior in a round, below which the search ends
_MIN_NOISE_FRACTION = 1e-3  # of the target's variance, so that a noiseless target does not add terms without end
_LOGIT_PRECISION = 0.1  # of a logistic coefficient's prior, which keeps it finite where the classes are separable
_MIN_INCLUSION = 0.02  # terms with a lower posterior probability are dropped


class SparseRegression:
    """Bayesian MARS: a linear or logistic model whose terms are products of one-column factors and an action.

    Each round proposes terms from the residuals and keeps the subset with the highest posterior probability. The fit
    is the posterior mean over subsets of the last round's terms. Another call to `fit` starts from the same terms.

    Attributes:
        preferred_columns: Columns that related models use, which get a higher prior probability.
        nuisance_column: A column that may only have a main effect, shared by all actions.
    """

    def __init__(
        self,
        data: TrainingRows,
        settings: FeatureSettings,
        preferred_columns: Collection[int] = (),
        nuisance_column: int | None = None,
    ) -> None:
        self.data, self.settings = data, settings
        self.preferred_columns, self.nuisance_column = preferred_columns, nuisance_column
        self.terms = [Term(SHARED)]
        self.is_logistic = False

    @property
    def columns(self) -> set[int]:
        """The columns of the most probable terms."""
        return {factor.column for term in self.terms for factor in term.factors}

    def fit(self, targets: Array, round_count: int, weights: Array | None = None) -> AdditiveModel:
        """Fit `targets[row]`, in the order of `data.rows`. For Boolean targets the model predicts the log odds."""
        self.is_logistic = targets.dtype == bool
        self._weights = np.ones(len(targets), np.float32) if weights is None else weights.astype(np.float32)
        if not len(targets) or targets.min() == targets.max():
            constant = targets[0] if len(targets) else 0.0
            return AdditiveModel(
                np.full(self.data.action_count, 60.0 * constant - 30 if self.is_logistic else constant)
            )
        mean = np.average(targets, weights=weights)
        center, scale = (np.log(mean / (1 - mean)), 1.0) if self.is_logistic else (mean, targets.std())
        self._center = np.float32(center if self.is_logistic else 0)
        self._targets = (targets if self.is_logistic else (targets - center) / scale).astype(np.float32)
        self._coefficients = np.zeros(len(self.terms))
        self._refit_terms(TermDesign(self.data, self.terms))
        # Round 0 finds the main effects, so a warm start skips it.
        first_round = int(len(self.terms) > 1)
        for round_index in range(first_round, first_round + round_count):
            pool = list(dict.fromkeys([*self.terms, *self._propose_terms(round_index)]))
            design = TermDesign(self.data, pool)
            search = self._build_search(design)
            gain = search.maximize_posterior()
            search.included[0] = True
            kept = np.flatnonzero(search.included)
            previous = dict(zip(self.terms, self._coefficients, strict=True))
            self.terms = [pool[index] for index in kept]
            self._coefficients = np.array([previous.get(term, 0.0) for term in self.terms])
            self._refit_terms(design.select_terms(kept), search.coefficients[kept])
            if gain < _MIN_GAIN and round_index:
                break
        if self.is_logistic and gain >= _MIN_GAIN:
            search = self._build_search(design)
        coefficients, inclusion = search.average_models(np.random.default_rng(0), self.settings.sample_count)
        coefficients[inclusion < _MIN_INCLUSION] = 0
        return self._build_model(pool, coefficients * scale, center)

    def _refit_terms(self, design: TermDesign, proposed: Array | None = None) -> None:
        """Maximise the posterior of the current terms' coefficients by damped Newton steps, starting at `proposed`."""
        precisions = self._compute_precisions(self.terms)
        if not self.is_logistic:
            if proposed is None:
                gram = design.compute_gram(self._weights) + 1e-6 * len(self._weights) * np.eye(len(self.terms))
                proposed = np.linalg.solve(
                    gram + np.diag(precisions), design.compute_moments(self._weights * self._targets)
                )
            self._coefficients = proposed
            residuals = self._targets - design.predict_rows(proposed)
            noise = max(residuals @ residuals / max(len(residuals) - len(proposed), 1), _MIN_NOISE_FRACTION)
            self._curvatures = self._weights / np.float32(noise)
            self._scores = self._curvatures * residuals
            return

        def compute_loss(coefficients: Array) -> tuple[float, Array]:
            logits = self._center + design.predict_rows(coefficients)
            losses = np.log1p(np.exp(-np.abs(logits))) + logits.clip(0) - self._targets * logits
            return float(self._weights @ losses) + precisions @ coefficients**2 / 2, logits

        loss, logits = compute_loss(self._coefficients)
        step = np.zeros(len(self.terms)) if proposed is None else proposed - self._coefficients
        for _ in range(12):
            for fraction in (1, 0.5, 0.25, 0.1, 0.02):
                new_loss, new_logits = compute_loss(self._coefficients + fraction * step)
                if new_loss <= loss:
                    self._coefficients, loss, logits = self._coefficients + fraction * step, new_loss, new_logits
                    break
            probabilities = expit(logits)
            self._scores = self._weights * (self._targets - probabilities)
            self._curvatures = self._weights * (probabilities * (1 - probabilities) + np.float32(1e-7))
            gradient = design.compute_moments(self._scores) - precisions * self._coefficients
            hessian = design.compute_gram(self._curvatures) + np.diag(precisions)
            step = np.linalg.solve(hessian + np.diag(1e-6 * hessian.diagonal()), gradient)
            if step @ gradient < 0.5:
                break

    def _propose_terms(self, round_index: int) -> list[Term]:
        data, settings = self.data, self.settings
        variances = (self._curvatures + self._scores**2) / 2  # bounds the influence of one outlier
        usage = self._count_column_usage()
        roots = [Term(action) for action in range(SHARED, data.action_count if data.action_count > 1 else 0)]
        parents = list(roots)
        if round_index and settings.max_order > 1:
            parents += self._list_parents()[: settings.parent_count]
        if round_index % 2 and settings.max_order > 1:
            columns = [
                column for column in np.argsort(-usage, kind="stable").tolist() if column != self.nuisance_column
            ]
            parents += screen_pairs(data, columns, self._scores, variances, settings.pair_count)
        column_penalties = self._compute_column_penalties(usage)
        ranked = []
        for evidence, parent, variants in propose_factors(data, list(dict.fromkeys(parents)), self._scores, variances):
            if variants[0].column != self.nuisance_column or parent == Term(SHARED):
                penalty = column_penalties[variants[0].column] + settings.interaction_penalty * len(parent.factors)
                ranked.append((evidence - penalty, parent, variants))
        ranked.sort(key=lambda proposal: -proposal[0])
        terms = list(roots)
        for evidence, parent, variants in ranked[: settings.proposal_count]:
            if evidence > -2:
                terms += [
                    parent,
                    *map(parent.add_factor, variants if parent.factors or parent.action != SHARED else variants[-1:]),
                ]
                if parent.factors and not variants[0].precision:
                    terms.append(Term(parent.action, variants[-1:]))
        return terms

    def _list_parents(self) -> list[Term]:
        """List the current terms, whole and with each factor removed, the action-specific ones first."""
        parents = []
        for action, factors in sorted(self.terms, key=lambda term: term.action == SHARED):
            subsets = [factors[:index] + factors[index + 1 :] for index in range(len(factors))]
            for subset in (*subsets, factors):
                if 0 < len(subset) < self.settings.max_order and not any(
                    factor.precision or factor.column == self.nuisance_column for factor in subset
                ):
                    parents.append(Term(action, subset))
        return list(dict.fromkeys(parents))

    def _count_column_usage(self) -> Array:
        columns = [*self.preferred_columns, *(factor.column for term in self.terms for factor in term.factors)]
        return np.bincount(np.array(columns, int), minlength=len(self.data.dictionaries))

    @staticmethod
    def _compute_column_penalties(usage: Array) -> Array:
        """Give half of the prior probability to the columns in use, so that irrelevant columns cost little power."""
        return -np.log(0.5 / len(usage) + 0.5 * (usage > 0) / max(int(np.count_nonzero(usage)), 1))

    def _compute_precisions(self, terms: Sequence[Term]) -> Array:
        default = _LOGIT_PRECISION if self.is_logistic else 1e-3
        return np.array([sum(factor.precision for factor in term.factors) or default for term in terms])

    def _build_search(self, design: TermDesign) -> SubsetSearch:
        """Build the subset problem of the second-order expansion of the log-likelihood around the current fit."""
        current = dict(zip(self.terms, self._coefficients, strict=True))
        coefficients = np.array([current.get(term, 0.0) for term in design.terms])
        usage = self._count_column_usage()
        unused_penalty = np.log(2 * len(usage))
        column_penalties = self._compute_column_penalties(usage)
        penalties = np.full(len(design.terms), self.settings.term_penalty)
        for index, term in enumerate(design.terms):
            penalties[index] += np.log(self.data.action_count) * (term.action != SHARED and len(term.factors) > 0)
            penalties[index] += self.settings.interaction_penalty * max(len(term.factors) - 1, 0)
            for factor in term.factors:
                is_only_use = usage[factor.column] == 1 and term in current
                penalties[index] += factor.penalty + (
                    unused_penalty if is_only_use else column_penalties[factor.column]
                )
        if self.is_logistic:  # the expansion understates the loss from removing a term that separates the classes
            penalties[np.abs(coefficients) > 5] = 0
        penalties[0] = -1e9  # the intercept
        gram = design.compute_gram(self._curvatures)
        moments = design.compute_moments(self._scores) + gram @ coefficients
        # The ratio of the sandwich variance to the model's guards against heteroscedasticity and heavy tails.
        dispersions = np.maximum(design.compute_square_moments(self._scores**2) / (gram.diagonal() + 1e-30), 1)
        gram += np.diag(self._compute_precisions(design.terms) + 1e-6 * gram.diagonal())
        return SubsetSearch(gram, moments, penalties, dispersions, np.array([term in current for term in design.terms]))

    def _build_model(self, terms: Sequence[Term], coefficients: Array, center: float) -> AdditiveModel:
        """Sum the terms that differ only in their last factor, and average out the nuisance column."""
        intercepts = np.zeros(self.data.action_count + 1)
        tables: Counter[tuple[Term, int]] = Counter()
        for (action, factors), coefficient in zip(terms, coefficients, strict=True):
            if not factors:
                intercepts[action] += coefficient
            elif factors[0].column == self.nuisance_column:
                intercepts[action] += coefficient * factors[0].values[self.data.bins[self.nuisance_column]].mean()
            elif coefficient:
                tables[Term(action, factors[:-1]), factors[-1].column] += coefficient * factors[-1].values
        products = [
            ProductTerm(
                action,
                (*(f.column for f in factors), column),
                (*(f.values for f in factors), np.asarray(table, np.float32)),
            )
            for ((action, factors), column), table in tables.items()
        ]
        return AdditiveModel(center + intercepts[:-1] + intercepts[SHARED], tuple(products))


class TermDesign:
    """The design matrix X of `terms`, stored as one dense block `[term, row]` for the rows of each action."""

    def __init__(
        self, data: TrainingRows, terms: Sequence[Term], blocks: list[tuple[Array, slice, Array]] | None = None
    ):
        self.data, self.terms = data, terms
        self.blocks = blocks or []
        actions = np.array([term.action for term in terms])
        for action, rows in enumerate([] if blocks else data.slices[:-1]):
            indices = np.flatnonzero((actions == action) | (actions == SHARED))
            bins = data.bins[:, rows]
            block = np.empty((len(indices), bins.shape[1]), np.float32)
            for position, index in enumerate(indices.tolist()):
                block[position] = terms[index].evaluate_factors(bins)
            self.blocks.append((indices, rows, block))

    def select_terms(self, kept: Array) -> TermDesign:
        masks = [np.isin(indices, kept) for indices, _, _ in self.blocks]
        blocks = [
            (np.searchsorted(kept, indices[mask]), rows, block[mask])
            for (indices, rows, block), mask in zip(self.blocks, masks, strict=True)
        ]
        return TermDesign(self.data, [self.terms[index] for index in kept], blocks)

    def predict_rows(self, coefficients: Array) -> Array:
        return np.concatenate([coefficients[indices].astype(np.float32) @ block for indices, _, block in self.blocks])

    def compute_moments(self, values: Array) -> Array:
        """Compute Xᵀ values."""
        moments = np.zeros(len(self.terms))
        for indices, rows, block in self.blocks:
            moments[indices] += block @ values[rows]
        return moments

    def compute_square_moments(self, values: Array) -> Array:
        """Compute (X ∘ X)ᵀ values."""
        moments = np.zeros(len(self.terms))
        for indices, rows, block in self.blocks:
            moments[indices] += np.einsum("tr,tr,r->t", block, block, values[rows])
        return moments

    def compute_gram(self, weights: Array) -> Array:
        """Compute Xᵀ diag(weights) X, in chunks that fit the cache and are summed in double precision."""
        gram = np.zeros((len(self.terms), len(self.terms)))
        for indices, rows, block in self.blocks:
            roots, total = np.sqrt(weights[rows]), np.zeros((len(block), len(block)))
            for start in range(0, len(roots), 2048):
                scaled = block[:, start : start + 2048] * roots[start : start + 2048]
                total += scaled @ scaled.T
            gram[np.ix_(indices, indices)] += total
        return gram
