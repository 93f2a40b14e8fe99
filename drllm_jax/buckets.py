"""Rounding sizes to a few static shapes, so that programs are compiled once."""

from collections.abc import Iterator, Sequence

import numpy as np


def bucket(size: int, smallest: int = 1, base: int = 2) -> int:
    """The least `smallest * base**n` that holds `size`."""
    while smallest < size:
        smallest *= base
    return smallest


def fine_bucket(size: int, smallest: int = 1) -> int:
    """Powers of two and the points halfway between them, where padding costs real work."""
    power = bucket(size, smallest)
    return power * 3 // 4 if power > max(smallest, 8) and size <= power * 3 // 4 else power


def tiles(total: int, largest: int, smallest: int = 32) -> Iterator[tuple[int, int]]:
    """(start, size) pieces that cover `total`. Sizes fall by fours, and only the last piece is padded."""
    start, size = 0, largest
    while start < total:
        while size // 4 >= smallest and total - start <= size * 3 // 4:
            size //= 4
        yield start, size
        start += size


def padded(array: np.ndarray, size: int, value: int = 0) -> np.ndarray:
    """`array` grown to `size` rows."""
    result = np.full((size, *array.shape[1:]), value, array.dtype)
    result[: len(array)] = array
    return result


def padded_rows(rows: Sequence[Sequence[int]], count: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Token rows as a [count, width] array that is padded on the right, and its mask."""
    mask = np.arange(width) < padded(np.array([len(row) for row in rows]), count)[:, None]
    tokens = np.zeros((count, width), np.int32)
    tokens[mask] = [token for row in rows for token in row]
    return tokens, mask


def by_length(lengths: Sequence[int], budget: int) -> Iterator[tuple[list[int], int, int]]:
    """Batches of like length, of about `budget` padded tokens: their indices, and their padded rows and width."""
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    while order:
        width = fine_bucket(lengths[order[0]], 16)
        count = min(bucket(max(budget // width, 1) + 1) // 2, bucket(len(order), base=4))
        yield order[:count], count, width
        order = order[count:]


def groups(costs: Sequence[int], budget: int) -> Iterator[slice]:
    """Consecutive runs whose costs stay within `budget`. An item that exceeds it runs alone."""
    start = total = 0
    for index, cost in enumerate(costs):
        if total + cost > budget and index > start:
            yield slice(start, index)
            start, total = index, 0
        total += cost
    if start < len(costs):
        yield slice(start, len(costs))
