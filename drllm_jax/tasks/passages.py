"""Plain text in passages of a bounded length."""

from collections.abc import Iterator

# No token is shorter than a byte, so this bounds the tokens under any tokeniser, and all models get the same
# passages. English has about a quarter as many.
MAX_BYTES = 512
_BREAKS = (b"\n\n", b". ", b".\n", "\u3002".encode(), b"\n", b" ")


def cut(text: str) -> Iterator[str]:
    """Each passage ends at the best break in its second half: a paragraph's end, a sentence's, a word's."""
    data, start = text.encode(), 0
    while start < len(data):
        end = start + MAX_BYTES
        if end < len(data):
            ends = (data.rfind(mark, start + MAX_BYTES // 2, end) + len(mark) for mark in _BREAKS)
            end = next((place for place in ends if place > start + MAX_BYTES // 2), end)
            while data[end] & 0xC0 == 0x80:  # inside a character
                end -= 1
        if passage := data[start:end].decode().strip():
            yield passage
        start = end
