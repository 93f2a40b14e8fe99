"""Graders turn a reply into a verdict, and may settle one before the reply has ended."""

import dataclasses
import enum
import functools
import hashlib
import inspect
import pathlib
import pkgutil
import unicodedata
from collections.abc import Callable
from typing import NamedTuple

import regex

from drllm_jax.errors import InputError, first_line
from drllm_jax.tasks import maths


class Verdict(enum.StrEnum):
    CORRECT = "correct"
    WRONG = "wrong"
    UNPARSED = "unparsed"  # the reply ended without an answer in the form asked for
    TRUNCATED = "truncated"  # the token limit came before an answer did
    TIMED_OUT = "timed_out"  # the maths grader gave up


class Reply(NamedTuple):
    text: str  # without the stop string
    ended_by: str  # "stop", "eos" or "length"


class Grader:
    # True if a reply that leaves the gold text is nearly always settled at once. One pass over the gold
    # tokens then gives the verdict, with no decoding.
    follows_gold = False

    @property
    def identity(self) -> str:
        """Changes whenever the verdicts might, so that stored ones are not reused."""
        return repr(self)

    def grade(self, reply: Reply, answer: str) -> Verdict:
        raise NotImplementedError

    def is_settled(self, opening: str, answer: str) -> bool:
        """Whether all replies that begin with `opening` are as right or wrong as `opening` itself."""
        return False

    def mentions(self, text: str, answer: str) -> bool:
        """Whether a rejected reply holds the answer all the same, so that only its format was at fault."""
        return bool(regex.search(rf"(?<![\w-]|\d[.,/]){regex.escape(answer)}(?!\w|[.,/]\d)", text))


def _judge(parsed: bool, correct: bool, reply: Reply) -> Verdict:
    if not parsed:
        return Verdict.TRUNCATED if reply.ended_by == "length" else Verdict.UNPARSED
    return Verdict.CORRECT if correct else Verdict.WRONG


@dataclasses.dataclass(frozen=True)
class Verbatim(Grader):
    """A space, the integer and the stop string, to the character."""

    follows_gold = True

    def grade(self, reply: Reply, answer: str) -> Verdict:
        parsed = reply.ended_by == "stop" and bool(regex.fullmatch(r" -?\d+", reply.text))
        return _judge(parsed, reply.text == f" {answer}", reply)

    def is_settled(self, opening: str, answer: str) -> bool:
        return not f" {answer}".startswith(opening)


@dataclasses.dataclass(frozen=True)
class Exact(Grader):
    """The whole reply equals the answer as text, apart from the white space around it."""

    def grade(self, reply: Reply, answer: str) -> Verdict:
        text = unicodedata.normalize("NFC", reply.text.strip())
        parsed = bool(text) and reply.ended_by != "length"
        return _judge(parsed, text == unicodedata.normalize("NFC", answer), reply)

    def is_settled(self, opening: str, answer: str) -> bool:
        # Only ASCII is certain: another character may yet combine with the next.
        return (opening + answer).isascii() and not answer.startswith(opening.strip())


@dataclasses.dataclass(frozen=True)
class Letter(Grader):
    """An option's letter at the start: `B`, `B. water`, `(B)`, `answer: b`, `The answer is **B**`."""

    # "A plant needs" and "I think" are prose, unless the letter was announced.
    _FORM = regex.compile(
        r"[\s*]*(?:(?i:(?:the )?(?:correct |right |best )?(?:answer|option|choice)(?: is)?)[\s:*]*[(\[]?"
        r"(?:(?P<letter>[A-Z])(?![\w'])|(?P<letter>[a-z])(?=[.):\]*]|[ \t]*\n))"
        r"|[(\[]?(?:(?P<letter>[A-Za-z])(?=[.):,\]*]|[ \t]*\n| [-(])|(?P<letter>[B-HJ-Z])(?= )))"
    )

    def grade(self, reply: Reply, answer: str) -> Verdict:
        found = self._FORM.match(reply.text + "\n")
        return _judge(bool(found), bool(found and found["letter"].upper() == answer), reply)

    def is_settled(self, opening: str, answer: str) -> bool:
        found = self._FORM.match(opening, partial=True)
        return found is None or (not found.partial and found.end() < len(opening.rstrip("\ufffd")))

    def mentions(self, text: str, answer: str) -> bool:
        return regex.findall(r"\b[A-Z]\b(?! [a-z])", text) == [answer]


@dataclasses.dataclass(frozen=True)
class Maths(Grader):
    """The first `\\boxed{}`, compared symbolically."""

    opened: str = ""  # the part of the reply that the prompt has written already
    # Without a box, take the reply's last number, as is usual after free reasoning.
    last_number: bool = False

    def grade(self, reply: Reply, answer: str) -> Verdict:
        found = maths.first_box(self.opened + reply.text)
        if found is None and self.last_number and reply.ended_by != "length":
            found = maths.last_number(reply.text)
        if not found:
            return _judge(False, False, reply)
        equal = maths.equivalent(answer, found)
        return Verdict.TIMED_OUT if equal is None else _judge(True, equal, reply)

    def is_settled(self, opening: str, answer: str) -> bool:
        return maths.first_box(self.opened + opening) is not None


@dataclasses.dataclass(frozen=True)
class Imported(Grader):
    """The user's `function(reply, answer)`: true, false, or None for a reply that it cannot parse."""

    path: str

    @functools.cached_property
    def identity(self) -> str:
        source = getattr(inspect.getmodule(self.function), "__file__", None)
        return self.path + (hashlib.sha256(pathlib.Path(source).read_bytes()).hexdigest() if source else "")

    @functools.cached_property
    def function(self) -> Callable[[str, str], bool | None]:
        try:
            function = pkgutil.resolve_name(self.path)
        except (ImportError, AttributeError, ValueError) as error:
            raise InputError(f"cannot import the grader {self.path!r}: {first_line(error)}") from None
        if not callable(function):
            raise InputError(f"the grader {self.path!r} is not a function; write it as module:function")
        return function

    def grade(self, reply: Reply, answer: str) -> Verdict:
        function = self.function
        try:
            result = function(reply.text, answer)
        except Exception as error:
            raise InputError(f"the grader {self.path} raised {error!r} on the reply {reply.text!r}") from error
        if result not in (None, True, False):
            raise InputError(f"the grader {self.path} must return True, False or None, not {result!r}")
        return _judge(result is not None, bool(result), reply)
