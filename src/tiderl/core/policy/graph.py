"""A deterministic finite-state controller as a sparse graph, which may have tens of thousands of nodes."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import numpy.typing as npt

from tiderl._base.arrays import Array, Integer, make_read_only
from tiderl._base.errors import InputError
from tiderl._jit.random_streams import sample_weighted
from tiderl.core.model import table
from tiderl.core.model.assembly import parse_indices
from tiderl.core.model.model import Model
from tiderl.core.model.spaces import HasSpaces, Spaces, match_spaces
from tiderl.core.policy import printing
from tiderl.core.policy.policy import Policy
from tiderl.core.policy.tabulation import UNDEFINED

_MAX_PRINTED_EDGES = 6  # per node


class ControllerGraph(NamedTuple):
    """The arrays of a controller, all of 64-bit integers. The node −1 marks an impossible observation."""

    action: Array  # of each node
    offsets: Array  # node n has the edges offsets[n]:offsets[n + 1], sorted by observation
    observation: Array  # of each edge
    successor: Array  # of each edge
    fallback: Array  # of each node: the successor for an observation without an edge
    first: Array  # the first node for each first observation, or one node if no observation comes first


@dataclass(frozen=True, eq=False, repr=False)
class GraphPolicy(Policy):
    """A finite-state controller: each node has an action, and the observation selects the next node.

    Examples:
        >>> doors = Spaces(("listen", "open"), ("quiet", "growl"), observes_first=False)
        >>> print(GraphPolicy.from_successors(doors, action=[0, 1], successors=[[1, 0], [0, 0]]))
        node   action   then
        0      listen   quiet → 1, growl → 0
        1      open     0
    """

    _spaces: Spaces
    graph: ControllerGraph
    model: Model | None = None

    def __post_init__(self) -> None:
        vars(self)["graph"] = ControllerGraph(*(make_read_only(np.array(part, np.int64)) for part in self.graph))

    @staticmethod
    def from_edges(
        spaces: Spaces,
        action: npt.ArrayLike,
        edges: tuple[npt.ArrayLike, npt.ArrayLike, npt.ArrayLike],
        first: npt.ArrayLike = 0,
        fallback: npt.ArrayLike = UNDEFINED,
    ) -> GraphPolicy:
        """Build a controller from each node's action, and unordered `edges` (nodes, observations, successors)."""
        actions = parse_indices("action", action, len(spaces.actions))
        node_count = actions.size
        if actions.ndim != 1 or not node_count:
            raise InputError("a graph needs one action for each of its nodes, and at least one node.")
        observation_count = len(spaces.observations)
        node = parse_indices("node", edges[0], node_count).astype(np.int64)
        observation = parse_indices("observation", edges[1], observation_count)
        if node.ndim != 1 or observation.shape != node.shape:
            raise InputError("the columns of the edges must be lists of one length.")
        successor = _parse_nodes("successor", edges[2], node_count, len(node))
        keys, order = np.unique(node * observation_count + observation, return_index=True)
        if len(keys) < len(node):
            raise InputError("a node has two edges for one observation.")
        graph = ControllerGraph(
            action=actions,
            offsets=table.compute_offsets(np.bincount(node, minlength=node_count)),
            observation=observation[order],
            successor=successor[order],
            fallback=_parse_nodes("fallback", fallback, node_count, node_count),
            first=_parse_nodes("first", first, node_count, observation_count if spaces.observes_first else 1),
        )
        return GraphPolicy(spaces, graph)

    @staticmethod
    def from_successors(
        spaces: Spaces, action: npt.ArrayLike, successors: npt.ArrayLike, first: npt.ArrayLike = 0
    ) -> GraphPolicy:
        """Build a controller from each node's action and the dense table `successors[node, observation]`."""
        dense = np.asarray(successors)
        shape = (np.size(action), len(spaces.observations))
        if dense.shape != shape:
            raise InputError(f"successors must have shape {shape}, not {dense.shape}.")
        node, observation = np.nonzero(dense != UNDEFINED)
        return GraphPolicy.from_edges(spaces, action, (node, observation, dense[node, observation]), first)

    @property
    def spaces(self) -> Spaces:
        return self._spaces

    @property
    def nodes(self) -> int:
        """The number of nodes."""
        return len(self.graph.action)

    @property
    def period(self) -> int:
        """Always 1: a controller counts steps with its nodes."""
        return 1

    def fitted(self, model: HasSpaces) -> Self:
        spaces = model.spaces
        if spaces is self.spaces or spaces == self.spaces:
            return self
        actions, observations = match_spaces(spaces, self.spaces)
        graph = self.graph
        edges = (table.compute_row_indices(graph.offsets), np.argsort(observations)[graph.observation], graph.successor)
        first = graph.first[observations] if spaces.observes_first else graph.first
        return self.from_edges(spaces, np.argsort(actions)[graph.action], edges, first, graph.fallback)  # type: ignore[return-value]

    def begin(self, observation: Integer) -> Integer:
        return self.graph.first[observation * self.spaces.observes_first]

    def decide(
        self, internal_state: Integer, random: np.random.Generator, mask: Array | None = None
    ) -> tuple[Integer, Integer]:
        action = self.graph.action[internal_state]
        return action if mask is None or mask[action] else sample_weighted(random, mask), internal_state

    def advance(self, internal_state: Integer, action: Integer, observation: Integer) -> Integer:
        keys, successors = self._edges
        edge_key = internal_state * len(self.spaces.observations) + observation
        edge_index = keys.searchsorted(edge_key)
        return np.where(keys[edge_index] == edge_key, successors[edge_index], self.graph.fallback[internal_state])

    @cached_property
    def _edges(self) -> tuple[Array, Array]:
        """Each edge's key and successor, with a sentinel that keeps `searchsorted` in range."""
        graph = self.graph
        keys = table.compute_row_indices(graph.offsets) * len(self.spaces.observations) + graph.observation
        return np.append(keys, np.iinfo(np.int64).max), np.append(graph.successor, UNDEFINED)

    def edges_of(self, node: int) -> dict[str, int]:
        """Return the successor of `node` for each observation that it has an edge for."""
        edge_range = slice(*self.graph.offsets[node : node + 2])
        pairs = zip(self.graph.observation[edge_range].tolist(), self.graph.successor[edge_range].tolist(), strict=True)
        return {self.spaces.observations[index]: successor for index, successor in pairs if successor != UNDEFINED}

    def first_nodes(self) -> dict[str, int]:
        """Return the first node for each first observation. The only key is "" if no observation comes first."""
        names = self.spaces.observations if self.spaces.observes_first else ("",)
        return {name: node for name, node in zip(names, self.graph.first.tolist(), strict=True) if node != UNDEFINED}

    def __str__(self) -> str:
        rows = [["node", "action", "then"]]
        for node in range(min(self.nodes, printing.MAX_ROWS // 2)):
            edges = self.edges_of(node)
            if self.graph.fallback[node] != UNDEFINED:
                edges["anything else"] = int(self.graph.fallback[node])
            rows.append([str(node), self.actions[self.graph.action[node]], _format_edges(edges)])
        text = printing.format_table(rows, {"nodes": self.nodes - len(rows) + 1})
        first = _format_edges(self.first_nodes())
        return text if first == "0" else f"start: {first}\n{text}"

    def __repr__(self) -> str:
        return f"Policy(graph of {self.nodes:,} node{'s' * (self.nodes > 1)}, {len(self.actions)} actions)"


def _parse_nodes(name: str, nodes_like: npt.ArrayLike, node_count: int, length: int) -> Array:
    values = np.asarray(nodes_like)
    is_integer = values.dtype.kind in "iu" or not values.size
    if not is_integer or values.shape not in ((), (length,)) or ((values < UNDEFINED) | (values >= node_count)).any():
        raise InputError(f"{name} must hold {length:,} nodes, from 0 to {node_count - 1}, or -1 for none.")
    return np.broadcast_to(values, (length,))


def _format_edges(edges: dict[str, int]) -> str:
    successors = set(edges.values())
    if len(successors) < 2:
        return "".join(map(str, successors))
    parts = [f"{name} → {successor}" for name, successor in edges.items()]
    suffix = f" and {len(parts) - _MAX_PRINTED_EDGES:,} more" if len(parts) > _MAX_PRINTED_EDGES else ""
    return ", ".join(parts[:_MAX_PRINTED_EDGES]) + suffix
