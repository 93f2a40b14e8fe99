"""The paper's length-aware Monte Carlo tree search, for one question."""

import dataclasses
import math
import random
from collections.abc import Mapping

from drllm_jax import routes
from drllm_jax.routes import Route

# Simulations that start before their rewards are known, so that their rollouts can share layers.
_LEAVES = 10


@dataclasses.dataclass(eq=False)
class Node:
    route: Route
    visits: int = 0
    reward: float = 0.0  # summed over the visits
    children: list["Node"] = dataclasses.field(default_factory=list)
    untried: list[Route] | None = None  # moves not yet made, once the node has been expanded


def ucb(node: Node, parent_visits: int, *, exploration: float, length_penalty: float) -> float:
    """Q/v + c sqrt(ln V / v) - lambda length / L"""
    bonus = exploration * math.sqrt(math.log(parent_visits) / node.visits)
    return node.reward / node.visits + bonus - length_penalty * sum(node.route) / len(node.route)


class MCTS:
    """A caller runs the routes that `propose` gives and reports them to `observe`, until none is left."""

    def __init__(
        self,
        num_layers: int,
        *,
        seed: str,
        simulations: int,
        exploration: float,
        length_penalty: float,
        random_child: float,
    ):
        """`random_child` is the chance that selection takes any child instead of the one with the best `ucb`."""
        self.root = Node(routes.dense(num_layers))
        self._rng, self._remaining = random.Random(seed), simulations
        self._exploration, self._length_penalty, self._random_child = exploration, length_penalty, random_child
        self._correct: dict[Route, bool] = {}
        self._waiting: list[list[Node]] = []  # paths from the root whose leaves have no reward yet

    def propose(self) -> list[Route]:
        """The next routes to run, none of them run before, and the dense one first of all."""
        if not self.root.visits:
            self.root.visits = 1
            self._waiting.append([self.root])
        while self._remaining and len(self._waiting) <= _LEAVES and not self._is_solved():
            self._remaining -= 1
            self._waiting.append(self._select_and_expand())
            self._back_up()
        return list(dict.fromkeys(path[-1].route for path in self._waiting))

    def observe(self, correct: Mapping[Route, bool]) -> None:
        self._correct |= correct
        self._back_up()

    @property
    def trunk(self) -> list[Route]:
        """The root and its children, from which every later route descends."""
        return [node.route for node in (self.root, *self.root.children)]

    def _select_and_expand(self) -> list[Node]:
        path = [self.root]
        while not (child := self._expand(path[-1])) and path[-1].children:
            path.append(self._select(path[-1]))
        path += [child] if child else []
        # A visit counts before its reward is known. This virtual loss spreads one wave over the tree.
        for node in path:
            node.visits += 1
        return path

    def _select(self, parent: Node) -> Node:
        if self._rng.random() < self._random_child:
            return self._rng.choice(parent.children)
        weights = {"exploration": self._exploration, "length_penalty": self._length_penalty}
        return max(parent.children, key=lambda child: ucb(child, parent.visits, **weights))

    def _expand(self, node: Node) -> Node | None:
        # Progressive widening. A node has about 3L moves, and trying them all first would never go deeper.
        if len(node.children) >= 1.4 * math.sqrt(node.visits) - 0.5:
            return None
        if node.untried is None:
            node.untried = routes.moves(node.route)
            self._rng.shuffle(node.untried)
        if not node.untried:
            return None
        node.children.append(Node(node.untried.pop()))
        return node.children[-1]

    def _back_up(self) -> None:
        for path in self._waiting:
            for node in path:
                node.reward += self._correct.get(path[-1].route, False)
        self._waiting = [path for path in self._waiting if path[-1].route not in self._correct]

    def _is_solved(self) -> bool:
        """A wrong dense answer is corrected, or a correct route is two layers shorter."""
        lengths = [sum(route) for route, correct in self._correct.items() if correct]
        return bool(lengths) and (not self._correct[self.root.route] or min(lengths) <= sum(self.root.route) - 2)
