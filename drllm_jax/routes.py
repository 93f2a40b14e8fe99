"""A route gives each layer a count: 0 skips it, 1 executes it, 2 repeats it."""

from collections.abc import Iterable
from typing import Any

from drllm_jax.errors import InputError

Route = tuple[int, ...]
SKIP, EXECUTE, REPEAT = 0, 1, 2
ACTIONS = ("skip", "execute", "repeat")
_COUNTS = {key: count for count in (SKIP, EXECUTE, REPEAT) for key in (count, str(count))}


def dense(num_layers: int) -> Route:
    return (EXECUTE,) * num_layers


def edited(route: Route, layers: Iterable[int], count: int) -> Route:
    changed = set(layers)
    return tuple(count if layer in changed else old for layer, old in enumerate(route))


def edits(route: Route) -> list[int]:
    """The layers whose count is not 1."""
    return [layer for layer, count in enumerate(route) if count != EXECUTE]


def one_edit_routes(num_layers: int) -> list[Route]:
    start = dense(num_layers)
    return [edited(start, [layer], count) for layer in range(num_layers) for count in (SKIP, REPEAT)]


def is_legal(route: Route) -> bool:
    """The search's limit: at most two skips in a row, and some layer runs. The model runs any route."""
    return any(route) and "000" not in to_digits(route)


def moves(route: Route) -> list[Route]:
    """The legal routes one move away: skip a layer, skip two adjacent layers, or repeat a layer."""
    free = [layer for layer, count in enumerate(route) if count == EXECUTE]
    children = [edited(route, [layer], count) for layer in free for count in (SKIP, REPEAT)]
    children += [edited(route, [layer, layer + 1], SKIP) for layer in free if layer + 1 in free]
    return [child for child in children if is_legal(child)]


def to_digits(route: Route) -> str:
    return "".join(map(str, route))


def parse(counts: Iterable[Any], num_layers: int | None = None) -> Route:
    """A route from digits such as "1102" or from any sequence of counts."""
    try:
        route = tuple(_COUNTS[count.item() if hasattr(count, "item") else count] for count in counts)
    except (KeyError, TypeError):
        raise InputError(f"a route is a sequence of 0, 1 or 2 for each layer, not {counts!r}") from None
    if num_layers is not None and len(route) != num_layers:
        raise InputError(f"the route has {len(route)} counts, but the model has {num_layers} layers")
    return route


def describe(route: Route) -> str:
    """A route in words, such as "skip 3, repeat 17"."""
    return ", ".join(f"{ACTIONS[route[layer]]} {layer}" for layer in edits(route)) or "dense"
