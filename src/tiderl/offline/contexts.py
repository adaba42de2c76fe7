"""The contexts in which a policy decides: their columns, their forbidden actions, and who is in them next."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from tiderl._base.arrays import Array
from tiderl._base.errors import format_names
from tiderl.core.model.spaces import Spaces
from tiderl.core.policy import frames
from tiderl.core.policy.distributions import mask_actions
from tiderl.core.policy.forbidden import compute_action_mask, list_condition_columns
from tiderl.data.linked_rows import LinkedRows
from tiderl.offline.limits import ActionLimits
from tiderl.offline.problem import divide

_MIN_OPEN_FRACTION = 0.1  # of a deployment's customers; with fewer open episodes, the next deployment starts afresh


class DecisionContexts(NamedTuple):
    """A context is a state, or a logged row if the policy depends on features.

    A condition of `forbidden` may hold for only some rows of a state. Each context therefore has one or more
    *variants*, one for each action mask among its rows.

    Attributes:
        rows: The log.
        spaces: The actions, and the states with their columns.
        frame: The columns of each context.
        is_tabular: Whether the contexts are states.
        action_mask: `[context, action]`: whether any variant of the context may take the action.
        variant_contexts: `[variant]`: the context of each variant, in increasing order.
        variant_masks: `[variant, action]`.
        variant_fractions: `[variant]`: its fraction of its context's rows.
    """

    rows: LinkedRows
    spaces: Spaces
    frame: pl.DataFrame
    is_tabular: bool
    action_mask: Array
    variant_contexts: Array
    variant_masks: Array
    variant_fractions: Array

    @staticmethod
    def from_log(rows: LinkedRows, spaces: Spaces, limits: ActionLimits, is_row_policy: bool) -> DecisionContexts:
        build = DecisionContexts._from_features if is_row_policy else DecisionContexts._from_states
        return build(rows, spaces, limits.get_forbidden(spaces.actions))

    @staticmethod
    def _from_features(rows: LinkedRows, spaces: Spaces, forbidden: Mapping[str, str]) -> DecisionContexts:
        assert rows.columns is not None
        mask = compute_action_mask(forbidden, spaces.actions, _select_condition_columns(rows, forbidden))
        frame = rows.columns.select(rows.feature_names)
        return DecisionContexts(rows, spaces, frame, False, mask, np.arange(len(rows)), mask, np.ones(len(rows)))

    @staticmethod
    def _from_states(rows: LinkedRows, spaces: Spaces, forbidden: Mapping[str, str]) -> DecisionContexts:
        """Evaluate each condition on the states if they determine it, and otherwise on the latest deployment's rows."""
        frame = frames.build_state_frame(spaces)
        exact_columns = set(frame.columns) - set(dict(spaces.bins))
        by_state = {
            action: text
            for action, text in forbidden.items()
            if exact_columns >= {*list_condition_columns({action: text})}
        }
        masks = compute_action_mask(by_state, spaces.actions, frame)
        states, counts = np.arange(len(masks)), np.ones(len(masks))
        if len(by_state) < len(forbidden):
            is_latest = rows.deployment == rows.deployment[-1]
            by_row = {action: text for action, text in forbidden.items() if action not in by_state}
            row_states = rows.state[is_latest]
            row_masks = masks[row_states] & compute_action_mask(
                by_row, spaces.actions, _select_condition_columns(rows, by_row).filter(is_latest)
            )
            absent = np.setdiff1d(states, row_states)
            pairs = pl.DataFrame(np.vstack([row_masks, masks[absent]])).insert_column(
                0, pl.Series("state", np.concatenate([row_states, absent]))
            )
            variants = pairs.group_by(pl.all()).len().sort(pl.all())
            states, counts = variants["state"].to_numpy(), variants["len"].to_numpy()
            masks = variants.drop("state", "len").to_numpy()
        action_mask = np.logical_or.reduceat(masks, np.searchsorted(states, np.arange(frame.height)))
        return DecisionContexts(
            rows, spaces, frame, True, action_mask, states, masks, counts / np.bincount(states, counts)[states]
        )

    @property
    def has_variants(self) -> bool:
        """Whether some context has more than one action mask."""
        return len(self.variant_contexts) > len(self.action_mask)

    def with_columns(self, names: Sequence[str]) -> DecisionContexts:
        """Keep only these columns of `frame`."""
        return self._replace(frame=frames.select_columns(self.frame, names))

    def check_condition_columns(self, limits: ActionLimits) -> Iterator[str]:
        """Warn of a condition's column that the stored rows lack, because they were read before it was set."""
        headings = self.frame.columns + ([] if self.rows.columns is None else self.rows.columns.columns)
        if missing := [name for name in limits.columns if frames.find_heading(headings, name) is None]:
            yield (
                f"The stored rows lack {format_names(missing)}. The policy obeys forbidden, but the estimates will "
                "allow for that only from the next new log on."
            )

    def apply_masks(self, policies: Array, default: Array) -> Array:
        """Return the mean distribution over each context's rows of `policies[..., context, action]`."""
        masked = mask_actions(policies[..., self.variant_contexts, :], self.variant_masks, default)
        if not self.has_variants:
            return masked
        starts = np.searchsorted(self.variant_contexts, np.arange(len(self.action_mask)))
        return np.add.reduceat(self.variant_fractions[:, None] * masked, starts, axis=-2)

    def weigh_variants(self, populations: Array) -> Array:
        """Convert `[population, context]` to `[population, variant]`."""
        return populations[:, self.variant_contexts] * self.variant_fractions

    def compute_current_population(self) -> Array:
        """Return the distribution `[context]` of the latest decisions outside the holdout."""
        return self._normalize_counts(self._get_row_contexts(), _weigh_current_rows(self.rows))

    def predict_next_population(self, proposals: Array) -> Array:
        """Return the distribution `[context]` of the next deployment, by one step from the latest decisions.

        Earlier transitions stand in for the missing ones, reweighted to the latest decisions within cells of the
        action and the state. Without states, the most likely action of `proposals[fold, context, action]` stands for
        the state. Customers who leave are replaced like earlier newcomers.
        """
        rows = self.rows
        contexts = self._get_row_contexts()
        current = _weigh_current_rows(rows)
        next_contexts = rows.next_state if self.is_tabular else rows.successor
        continues = (next_contexts >= 0) & ~rows.terminated
        transition_weights = rows.transition_weight * (continues | rows.terminated)
        signatures = contexts if self.is_tabular else proposals.mean(axis=0).argmax(axis=1)
        cells = signatures.astype(np.intp) * rows.shape[1] + rows.action
        ratios = divide(np.bincount(cells, current), np.bincount(cells, transition_weights))[cells]
        flows = transition_weights * ratios
        starts = rows.start_weight * (rows.time_period > 0)
        starts = starts if starts.any() else rows.start_weight
        counts = current * (ratios == 0) + starts * divide(flows @ rows.terminated, starts.sum())
        indices = np.concatenate([contexts, next_contexts[continues]])
        return self._normalize_counts(indices, np.concatenate([counts, flows[continues]]))

    def _get_row_contexts(self) -> Array:
        return self.rows.state if self.is_tabular else np.arange(len(self.rows))

    def _normalize_counts(self, contexts: Array, weights: Array) -> Array:
        return np.bincount(contexts, weights / weights.sum(), len(self.action_mask))


def _select_condition_columns(rows: LinkedRows, forbidden: Mapping[str, str]) -> pl.DataFrame:
    """Return the stored columns. One that no log has supplied since the condition was set is null."""
    frame = pl.DataFrame(height=len(rows)) if rows.columns is None else rows.columns
    missing = [name for name in list_condition_columns(forbidden) if frames.find_heading(frame.columns, name) is None]
    return frame.with_columns(pl.lit(None).alias(name) for name in missing)


def _weigh_current_rows(rows: LinkedRows) -> Array:
    """Select each remaining customer's last row, or all of the latest deployment if its episodes are complete."""
    weights = rows.weight * (rows.deployment == rows.deployment[-1])
    if (weights * (rows.holdout != 1)).any():
        weights = weights * (rows.holdout != 1)
    is_last = rows.successor < 0
    if (weights @ (is_last & ~rows.terminated)) < _MIN_OPEN_FRACTION * (weights @ is_last):
        return weights
    latest_period = rows.time_period[is_last & ~rows.terminated & (weights > 0)].max(initial=0)
    return weights * is_last * (~rows.terminated | (rows.time_period >= latest_period))
