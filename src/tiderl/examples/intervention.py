"""The grids of the performative papers, in which a follower may override the learner's moves."""

from collections.abc import Sequence

import numpy as np

from tiderl._base.arrays import INDEX, Array
from tiderl._base.errors import InputError, quote_name, require_count, require_number
from tiderl._jit.decorators import kernel
from tiderl._jit.random_streams import create_generator
from tiderl._linalg import direct
from tiderl._linalg.bellman import Mdp, compute_expectation
from tiderl.core.model.model import Model
from tiderl.core.model.table import OutcomeTable, compute_offsets
from tiderl.core.policy.policy import TablePolicy
from tiderl.performative.world import World, gradual

LAYOUT = ("SSSS", "SF.H", "S.HH", "SF.G")
LAYOUT_8 = ("SSSSSSSS", "S.F.H...", "S..H..F.", "SF...H.F", "S..H..F.", "SHH.F.H.", "SH..H.H.", "S..H.F.G")
CELL_REWARDS = {"S": -0.01, ".": -0.01, "F": -0.02, "H": -0.5, "G": 1.0}
MOVES = {"left": (0, -1), "right": (0, 1), "up": (-1, 0), "down": (1, 0)}
INTERVENTION_COST = 0.05

GridLayout = str | Sequence[str]


def grid(
    seed: int = 0,
    rate: float = 0.5,
    layout: GridLayout = LAYOUT,
    followers: int | Sequence[GridLayout] = 1,
    inverse_temperature: float = 1.0,
    discount: float = 0.9,
) -> World:
    """The intervention grid of Rank et al. (2024).

    Args:
        seed: Draws each follower's own copy of the grid.
        rate: How far the follower moves towards its best response in a round, the paper's w.
        layout: Rows of S (start), G (goal), H (hole), F and `.`, as a list or joined by `/`.
        followers: Their number, or their own layouts. Their Q tables are averaged.
        inverse_temperature: Of the softmax over that average.
        discount: For the learner and the followers.
    """
    rows = _parse_layout(layout)
    require_number("inverse_temperature", inverse_temperature)
    require_number("discount", discount, 0, 1 - 1e-9)
    cells = np.array(list("".join(rows)))
    if isinstance(followers, int):
        require_count("followers", followers, 1, 10_000)
        random = create_generator(seed, 5)
        shape = (followers, len(cells))
        redrawn = (random.random(shape) < 0.3) & ~np.isin(cells, ["S", "G"])
        follower_cells = np.where(redrawn, random.choice([".", "F", "H"], shape), cells)
    else:
        layouts = [_parse_layout(copy) for copy in followers]
        if not layouts or any(list(map(len, copy)) != list(map(len, rows)) for copy in layouts):
            raise InputError("each follower's layout must have the shape of the grid.")
        follower_cells = np.array([list("".join(copy)) for copy in layouts])
    response = _FollowerResponse(rows, cells, follower_cells, float(inverse_temperature), float(discount))
    return World(response.start, gradual(response, rate), rows)


def grid8(seed: int = 0, followers: int = 50, inverse_temperature: float = 1.0, discount: float = 0.9) -> World:
    """The 8×8 grid of Mandal, Triantafyllou and Radanovic (2023), whose 50 followers respond at once."""
    return grid(seed, 1.0, LAYOUT_8, followers, inverse_temperature, discount)


def find_neighbors(height: int, width: int) -> Array:
    """Return the cell `[cell, move]` that each move leads to. A move into a wall stays in the cell."""
    row, column = np.divmod(np.arange(height * width), width)
    steps = MOVES.values()
    return np.stack([np.clip(row + r, 0, height - 1) * width + np.clip(column + c, 0, width - 1) for r, c in steps], 1)


def _parse_layout(layout: GridLayout) -> tuple[str, ...]:
    rows = tuple(row.upper() for row in (layout.replace("/", " ").split() if isinstance(layout, str) else layout))
    for number, row in enumerate(rows, 1):
        if len(row) != len(rows[0]) or not set(row) <= set(CELL_REWARDS):
            raise InputError(
                f"row {number} of the layout, {quote_name(row)}, must be {len(rows[0])} of S, G, H, F and '.'."
            )
    if "S" not in "".join(rows):
        raise InputError("the layout has no start cell, S.")
    return rows


class _FollowerResponse:
    """The instant response. Every row lists all four moves, so that all models share one sparsity pattern."""

    def __init__(
        self, rows: tuple[str, ...], cells: Array, follower_cells: Array, inverse_temperature: float, discount: float
    ) -> None:
        height = len(rows)
        width = len(rows[0])
        row, column = np.divmod(np.arange(len(cells)), width)
        goal = cells == "G"
        neighbors = find_neighbors(height, width)
        neighbors[goal] = np.flatnonzero(goal)[:, None]
        get_reward = np.vectorize(CELL_REWARDS.__getitem__)
        self.width = width
        self.inverse_temperature = inverse_temperature
        self.move_reward = np.ascontiguousarray(get_reward(cells)[neighbors] * ~goal[:, None])
        self.order = np.argsort(neighbors, axis=1, kind="stable").astype(INDEX)
        # A follower has four overrides with one outcome each, and a fifth action that does not intervene.
        self.offsets = compute_offsets(np.tile([1, 1, 1, 1, 4], len(cells)))
        self.target = np.tile(neighbors, 2).astype(INDEX).ravel()
        self.move_discount = discount * ~goal[neighbors]
        self.follower_reward = np.ascontiguousarray(get_reward(follower_cells)[:, neighbors] * ~goal[:, None])
        self.start = Model.from_outcomes(
            state=np.arange(len(cells))[:, None, None],
            action=np.arange(4)[:, None],
            next_state=neighbors[:, None],
            probability=np.eye(4),
            reward=self.move_reward[..., None],
            ends=goal[neighbors][:, None],
            states=[f"{r},{c}" for r, c in zip(row, column, strict=True)],
            actions=MOVES,
            start=(cells == "S") / (cells == "S").sum(),
            discount=discount,
        )

    def __call__(self, model: Model, policy: TablePolicy) -> Model:
        probabilities = policy.table[0]
        if policy.table.shape != (1, *self.move_reward.shape):
            raise InputError("the grid's followers respond only to a policy of period 1 on the state.")
        offsets, target, observation, _, _, ends = self.start.table
        weight = np.empty(len(target))
        reward = np.empty(len(target))
        follower_arguments = (
            self.offsets,
            self.target,
            self.move_discount,
            self.follower_reward,
            self.width,
            self.inverse_temperature,
        )
        _fill_response(
            probabilities if probabilities.flags.carray else probabilities.copy(),
            *follower_arguments,
            self.move_reward,
            self.order,
            weight,
            reward,
        )
        return self.start.with_table(OutcomeTable(offsets, target, observation, weight, reward, ends))


@kernel
def _fill_response(
    policy: Array,
    offsets: Array,
    target: Array,
    move_discount: Array,
    follower_reward: Array,
    width: int,
    inverse_temperature: float,
    move_reward: Array,
    order: Array,
    weight: Array,
    reward: Array,
) -> None:
    """Fill each outcome's `weight` and `reward` under the followers' softmax response to `policy[cell, move]`.

    `offsets` and `target` describe a follower's MDP. `move_discount` (0 into the goal) and `move_reward` are
    `[cell, move]`, `follower_reward` is `[follower, cell, move]`, and `order` sorts each cell's moves by target.
    """
    size = len(policy)
    mdp = Mdp(offsets, target, np.empty(8 * size), np.empty((size, 5)))
    band = direct.allocate_band(size, width)
    total_q = np.empty((size, 5))
    values = np.empty(size)
    for state in range(size):
        values[state] = 0.0
        for move in range(4):
            mdp.weight[8 * state + move] = move_discount[state, move]
            mdp.weight[8 * state + 4 + move] = move_discount[state, move] * policy[state, move]
    for follower in range(len(follower_reward)):
        for state in range(size):
            mdp.reward[state, 4] = 0.0
            for move in range(4):
                mdp.reward[state, move] = follower_reward[follower, state, move] - INTERVENTION_COST
                mdp.reward[state, 4] += policy[state, move] * follower_reward[follower, state, move]
        direct.optimize_values(mdp, width, band, values)
        for state in range(size):
            for choice in range(5):
                next_value = compute_expectation(offsets, target, mdp.weight, INDEX(5 * state + choice), values)
                total_q[state, choice] = (
                    mdp.reward[state, choice] + next_value + (total_q[state, choice] if follower else 0.0)
                )
    softmax = np.empty(5)
    for state in range(size):
        best = -np.inf
        for choice in range(5):
            best = max(best, total_q[state, choice])
        scale = 0.0
        for choice in range(5):
            softmax[choice] = np.exp(inverse_temperature / len(follower_reward) * (total_q[state, choice] - best))
            scale += softmax[choice]
        scale = 1 / scale
        override_reward = 0.0
        for move in range(4):
            override_reward += softmax[move] * move_reward[state, move]
        for action in range(4):
            expected_reward = (override_reward + softmax[4] * move_reward[state, action]) * scale
            for slot in range(4):
                k = INDEX(16 * state + 4 * action + slot)
                move = order[state, slot]
                weight[k] = (softmax[move] + softmax[4] * (move == action)) * scale
                reward[k] = expected_reward
