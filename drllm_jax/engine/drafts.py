"""Guesses at a reply's next tokens. A step checks several at the cost of about one, and keeps only the right ones."""

from collections.abc import Sequence

from drllm_jax.model import backend

_WIDTHS = (1, 4, 8)


class Drafter:
    """Follows an expected reply while that holds, and otherwise what came after the latest tokens before."""

    def __init__(self, prompt: Sequence[int], expected: Sequence[int]):
        # Tokens as characters, so that `str.rfind` does the searching.
        self._earlier, self._expected, self._reply = _as_text(prompt), _as_text(expected), ""
        # By kind of guess (0 for the expected reply, else how many tokens matched): hits and tries, with a prior.
        self._record = {0: [3.0, 4.0], 4: [1.5, 2.0], 2: [0.6, 2.0], 1: [0.3, 2.0]}

    def guess(self, count: int) -> list[tuple[int, float]]:
        """Up to `count` tokens, each with an estimate of the chance that it is right if those before it are."""
        reply = self._reply
        guesses: list[tuple[int, float]] = []
        while len(guesses) < count and (found := self._next(reply)):
            character, kind = found
            reply += character
            guesses.append((ord(character), self._record[kind][0] / self._record[kind][1]))
        return guesses

    def add(self, token: int) -> None:
        if found := self._next(self._reply):
            hits, tries = self._record[found[1]]
            self._record[found[1]] = [0.9 * hits + (found[0] == chr(token)), 0.9 * tries + 1]
        self._reply += chr(token)

    def _next(self, reply: str) -> tuple[str, int] | None:
        if len(reply) < len(self._expected) and self._expected.startswith(reply):
            return self._expected[len(reply)], 0
        text = self._earlier + self._expected + reply
        for size in (4, 2, 1):
            if len(reply) >= size and (at := text.rfind(reply[-size:], 0, len(text) - 1)) >= 0:
                return text[at + size], size
        return None


def best_width(guesses: Sequence[Sequence[tuple[int, float]]], rows: int) -> int:
    """The tokens for each of a step's `rows` that promise the most new tokens for the step's cost."""

    def expected(guess: Sequence[tuple[int, float]]) -> float:
        total = chance = 1.0
        for _, right in guess:
            chance *= right
            total += chance
        return total

    overhead = backend.current().step_overhead
    return max(_WIDTHS, key=lambda w: sum(expected(guess[: w - 1]) for guess in guesses) / (overhead + rows * w))


MOST_GUESSES = _WIDTHS[-1] - 1


def _as_text(tokens: Sequence[int]) -> str:
    return "".join(map(chr, tokens))
