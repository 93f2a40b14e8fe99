"""Which rows ask the same question. Splits, folds and intervals all count questions, and not rows."""

import collections
import dataclasses
import hashlib
import unicodedata
from collections.abc import Iterable, Sequence

import regex

from drllm_jax.tasks.task import Example

_PLAIN = str.maketrans({"\u2212": "-", "\u2013": "-", "\u2014": "-", "\u2010": "-", "\u2011": "-", "\u2026": "."})
_APOSTROPHE = regex.compile(r"(?<=\p{L}) ?['\u2018\u2019`\u00b4](?=\p{L})|\p{Cf}")
# Words, numbers and signs. Other punctuation is dropped, but for where it belongs to a number or a formula.
_MEANINGFUL = regex.compile(
    r"""[\p{Han}\p{Hiragana}\p{Katakana}]  # written without spaces, so each is a word
    | [[\p{L}\p{M}]--[\p{Han}\p{Hiragana}\p{Katakana}]]+
    | (?:(?<![\w.])\.)?\p{N}+(?:[.,:]\p{N}+)*(?:!(?!!*$))*  # 1.5, 3:30, 5!
    | (?<=\b\p{L})['\u2019\u2032]+(?=\()  # f'(x)
    | (?<!\p{L}{2}\ ?)- | -(?!\ ?\p{L}{2})  # a minus, unless it stands between words
    | !=
    | [\p{S}*/\\%&\#@_(){}\[\]]""",
    regex.VERBOSE | regex.VERSION1,
)
# Wide and ligature forms are spellings. Superscripts and fractions, which NFKC would flatten too, are not.
_COMPATIBLE = regex.compile(r"[\uff01-\uff5e\ufb00-\ufb06]")


def normalised(text: str) -> str:
    """The text without its letter case, its spacing, and the punctuation that carries no meaning."""
    text = _COMPATIBLE.sub(lambda found: unicodedata.normalize("NFKC", found[0]), unicodedata.normalize("NFC", text))
    text = " ".join(text.translate(_PLAIN).casefold().split())
    return " ".join(_MEANINGFUL.findall(_APOSTROPHE.sub("", text))) or text


def key(example: Example, parts: Iterable[str] | None = None) -> str:
    """A digest of the wording and of `parts`, by default the set of choices: many may ask "Which is true?"."""
    texts = [*(text for _, text in example.history), example.question or example.answer]
    named = [*map(normalised, texts), "", *sorted(map(normalised, example.choices if parts is None else parts))]
    return hashlib.sha256("\n".join(named).encode()).hexdigest()[:20]


def identified(examples: Sequence[Example]) -> list[Example]:
    """The examples with their identities.

    Twins have the same wording and, if they have choices, the same set of them or the same right one.
    """
    parents: dict[str, str] = {}

    def root(name: str) -> str:
        while (parent := parents.get(name, name)) != name:
            parents[name] = name = parents.get(parent, parent)
        return name

    keys = list(map(key, examples))
    for example, own in zip(examples, keys, strict=True):
        if example.choices:
            # The smallest key names the group, whatever the order of its rows.
            first, last = sorted([root(own), root(key(example, [example.answer_text]))])
            parents[last] = first
    return [dataclasses.replace(example, identity=root(own)) for example, own in zip(examples, keys, strict=True)]


def conflicts(examples: Iterable[Example]) -> int:
    """The number of questions for which no answer is right in every row."""
    agreed: dict[str, set[str]] = collections.defaultdict(set)
    for example in examples:
        answers = {text.casefold() for text in (example.answer_text, *example.accepted)}
        agreed[example.identity] = agreed.get(example.identity, answers) & answers
    return sum(not answers for answers in agreed.values())
