"""Training examples, and their packing into arrays of a few shapes with little padding."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from drllm_jax import buckets
from drllm_jax.engine import forest
from drllm_jax.engine.forest import Forest
from drllm_jax.model.attention import Rows
from drllm_jax.tasks.tokenizer import Tokens


class Lesson(NamedTuple):
    """A prompt with the reply to learn, or with choices among which the `gold` one should be likeliest."""

    prompt: Tokens
    replies: tuple[Tokens, ...]
    gold: int = 0

    @property
    def sequences(self) -> list[Tokens]:
        return [self.prompt + reply[:-1] for reply in self.replies]

    @property
    def weight(self) -> int:
        """A loss is a mean over the tokens of replies, or over choices made."""
        return len(self.replies[0]) if len(self.replies) == 1 else 1


class Reads(NamedTuple):
    """Where the loss looks. Every array is padded, and padding belongs to a last reply that is never gold."""

    states: Any  # [states]: the tokens whose logits are needed, as indices into the flattened batch
    rows: Any  # [reads]: for each token of each reply, the entry of `states` that predicts it
    targets: Any  # [reads]
    reply: Any  # [reads]: the reply that it belongs to
    lesson: Any  # [reads]: for each reply, its lesson
    likelihood: Any  # [reads]: for each reply, the weight of its negative log-likelihood
    ranking: Any  # [reads]: for each reply, 1 if it is the gold one among several


class Batch(NamedTuple):
    tokens: Any  # [rows, width]
    real: Any  # [rows, width]
    context: Any
    reads: Reads


# Beside the cross-entropy among choices, this much of the gold one's likelihood keeps the model fluent.
_FLUENCY = 0.02


def padded_size(tokens: int) -> int:
    return buckets.fine_bucket(tokens, 2 * forest.RUN)


def packed(lessons: Iterable[Lesson], tokens: int, most: int) -> Iterator[list[Lesson]]:
    """Consecutive lessons, `most` at a time or as many as fill `tokens`, where common prefixes count once.

    A prefix that takes up most of `tokens`, such as solved examples, raises the limit, so that it is still shared.
    """
    group: list[Lesson] = []
    tree: dict[tuple[int, int], int] = {}
    limit = tokens
    for lesson in lessons:
        _grow(tree, lesson)
        if group and (len(tree) > limit or len(group) == most):
            yield group
            group, tree = [], {}
            _grow(tree, lesson)
        if not group:
            limit = max(tokens, padded_size(len(tree) * 5 // 4))
        group.append(lesson)
    if group:
        yield group


def stream(lessons: Sequence[Lesson], batch_size: int, seed: Sequence[int]) -> Iterator[list[Lesson]]:
    """Shuffled batches without end. They hold about `batch_size` lessons, and nearly fill one padded size."""
    sample = [lessons[row] for row in np.random.default_rng(0).permutation(len(lessons))[: 16 * batch_size].tolist()]
    groups = [sample[start : start + batch_size] for start in range(0, len(sample), batch_size)]
    usual = np.median([len(Forest.of(s for lesson in group for s in lesson.sequences).token) for group in groups])
    rng = np.random.default_rng(seed)
    endless = (lessons[row] for _ in itertools.count() for row in rng.permutation(len(lessons)).tolist())
    return packed(endless, padded_size(int(0.9 * usual)), min(2 * batch_size, len(lessons)))


def assemble(lessons: Sequence[Lesson], *, share_prefixes: bool) -> Batch:
    tokens, real, context, paths = (_as_tree if share_prefixes else _as_rows)(lessons)
    replies = [(row, index, lesson) for row, lesson in enumerate(lessons) for index in range(len(lesson.replies))]
    predicting = [path[len(lesson.prompt) - 1 :] for path, (_, _, lesson) in zip(paths, replies, strict=True)]
    states, rows = np.unique(np.concatenate(predicting), return_inverse=True)
    is_gold = np.array([index == lesson.gold for _, index, lesson in replies], np.float32)
    is_ranked = np.array([len(lesson.replies) > 1 for _, _, lesson in replies])
    size = buckets.bucket(len(rows) + 1, 256, 8)

    def indices(values: Any, filler: int = 0) -> np.ndarray:
        return buckets.padded(np.asarray(values, np.int32), size, filler)

    reads = Reads(
        buckets.padded(states.astype(np.int32), buckets.fine_bucket(len(states), 32)),
        indices(rows),
        indices([token for lesson in lessons for reply in lesson.replies for token in reply]),
        indices(np.repeat(np.arange(len(replies)), list(map(len, predicting))), size - 1),
        indices([row for row, _, _ in replies], size - 1),
        buckets.padded(np.where(is_ranked, _FLUENCY * is_gold, is_gold), size),
        buckets.padded(is_gold * is_ranked, size),
    )
    return Batch(tokens, real, context, reads)


def _as_tree(lessons: Sequence[Lesson]) -> tuple[Any, Any, Any, list[np.ndarray]]:
    sequences = [sequence for lesson in lessons for sequence in lesson.sequences]
    trees = Forest.of(sequences)
    size = padded_size(len(trees.token))
    (piece,) = forest.pieces(trees.depth, trees.end, [(0, size)], base=4)
    tokens = buckets.padded(trees.token, size).reshape(piece.tile.end.shape)
    return tokens, piece.tile.end > 0, piece.tile, [trees.paths[sequence] for sequence in sequences]


def _as_rows(lessons: Sequence[Lesson]) -> tuple[Any, Any, Any, list[np.ndarray]]:
    sequences = [sequence for lesson in lessons for sequence in lesson.sequences]
    count, width = buckets.fine_bucket(len(sequences), 4), buckets.fine_bucket(max(map(len, sequences)), 16)
    tokens, real = buckets.padded_rows(sequences, count, width)
    positions = np.tile(np.arange(width, dtype=np.int32), (count, 1))
    lengths = buckets.padded(np.array([len(lesson.prompt) for lesson in lessons for _ in lesson.replies]), count)
    paths = [row * width + np.arange(len(sequence)) for row, sequence in enumerate(sequences)]
    parts: Any = positions, real, positions < lengths[:, None]
    return tokens, real, Rows(*parts), paths


def _grow(tree: dict[tuple[int, int], int], lesson: Lesson) -> None:
    """Adds the lesson to a prefix tree, which maps (parent, token) to a node."""
    for sequence in lesson.sequences:
        node = -1
        for token in sequence:
            node = tree.setdefault((node, token), len(tree))
