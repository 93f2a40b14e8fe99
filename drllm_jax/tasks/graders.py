"""Graders turn a reply into a verdict, and may settle one before the reply has ended."""

import dataclasses
import enum
import functools
import importlib.metadata
import pathlib
import unicodedata
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import regex

from drllm_jax.errors import InputError
from drllm_jax.storage import digest
from drllm_jax.tasks import letters, maths, sources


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
        return f"{self!r} {self._code()}"

    def _code(self) -> str:
        return _digest_of("graders")

    def grade(self, reply: Reply, answer: str) -> Verdict:
        raise NotImplementedError

    def is_settled(self, opening: str, answer: str) -> bool:
        """Whether all replies that begin with `opening` are as right or wrong as `opening` itself."""
        return False

    def mentions(self, text: str, answer: str) -> bool:
        """Whether a rejected reply holds the answer all the same, so that only its format was at fault."""
        return bool(regex.search(rf"(?<![\w-]|\d[.,/]){regex.escape(answer)}(?!\w|[.,/]\d)", text))


@functools.cache
def _digest_of(*modules: str, libraries: tuple[str, ...] = ()) -> str:
    code = [pathlib.Path(__file__).with_name(f"{name}.py").read_text("utf-8") for name in modules]
    return digest(code, [importlib.metadata.version(name) for name in libraries])


def _judge(parsed: bool, correct: bool, reply: Reply) -> Verdict:
    if not parsed:
        return Verdict.TRUNCATED if reply.ended_by == "length" else Verdict.UNPARSED
    return Verdict.CORRECT if correct else Verdict.WRONG


def _spoken(text: str) -> str:
    """The reply after the thinking block that it opens with. Empty while that is open."""
    start = text.lstrip()
    if start.startswith("<think>"):
        return start.partition("</think>")[2]
    return text


def _known(opening: str) -> str:
    """The part of what is spoken in an unfinished reply that no further text can change."""
    opening = opening.rstrip("\ufffd")  # half a character
    return "" if "<think>".startswith(opening.lstrip()) else _spoken(opening)


def plain(text: str) -> str:
    """A typed value as a person writes it: `18.0` as `18`, `TRUE` as `True`, a widened float32 as `0.1`."""
    if text.lower() in ("true", "false"):
        return text.capitalize()
    if regex.fullmatch(r"-?\d{1,7}\.\d{9,}(?:e-\d+)?", text) and repr(float(np.float32(text))) == text:
        return min(text, str(np.float32(text)), key=len) if len(text.lstrip("-0.")) > 15 else text
    return regex.sub(r"^(-?(?:0|[1-9]\d*))\.0$", r"\1", text)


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
    """The whole reply equals the answer as text, apart from the white space around it and a typed value's form."""

    def grade(self, reply: Reply, answer: str) -> Verdict:
        text = unicodedata.normalize("NFD", _spoken(reply.text).strip())
        return _judge(bool(text) and reply.ended_by != "length", text in self._spellings(answer), reply)

    def is_settled(self, opening: str, answer: str) -> bool:
        # The order of the last character's accents is not yet final.
        text = regex.sub(r"\p{M}+\Z", "", unicodedata.normalize("NFD", _known(opening).strip()))
        return not any(spelling.startswith(text) for spelling in self._spellings(answer))

    @staticmethod
    def _spellings(answer: str) -> set[str]:
        short = plain(answer)
        spellings = {answer, short}
        if short in ("True", "False"):
            spellings |= {short.lower(), short.upper()}
        return {unicodedata.normalize("NFD", spelling) for spelling in spellings}


@dataclasses.dataclass(frozen=True)
class Letter(Grader):
    """An option's letter where it is given as the answer: `B`, `B. water`, `(B)`, `The answer is **B**`."""

    # Whether a reply that opens with prose may announce its letter later. If so, prose is never settled early.
    anywhere: bool = True

    def _code(self) -> str:
        return _digest_of("graders", "letters")

    def grade(self, reply: Reply, answer: str) -> Verdict:
        text = _spoken(reply.text)
        letter, _ = letters.opening(text, ended=True, lists=self.anywhere)
        if letter is None and self.anywhere:
            letter = letters.announced(text)
        return _judge(letter is not None, letter == answer, reply)

    def is_settled(self, opening: str, answer: str) -> bool:
        text = _known(opening)
        letter, may_change = letters.opening(text, ended=False, lists=self.anywhere)
        if self.anywhere:
            return letter is not None and not may_change
        return not (may_change and letters.may_open_with(text, answer))

    def mentions(self, text: str, answer: str) -> bool:
        return regex.findall(r"\b[A-Z]\b(?! [a-z])", text) == [answer]


@dataclasses.dataclass(frozen=True)
class Maths(Grader):
    """The first `\\boxed{}`, compared symbolically."""

    opened: str = ""  # the part of the reply that the prompt has written already
    # For free reasoning: the last box counts instead, or without one the answer that the prose states.
    final: bool = False

    def _code(self) -> str:
        libraries = ("math-verify", "latex2sympy2-extended", "sympy")
        return _digest_of("graders", "maths", "prose", "quantities", "symbolic", libraries=libraries)

    def grade(self, reply: Reply, answer: str) -> Verdict:
        try:
            found = self._find(reply)
            return _judge(
                bool(found), bool(found) and maths.equivalent(plain(maths.final_answer(answer)), found), reply
            )
        except TimeoutError:
            return Verdict.TIMED_OUT

    def _find(self, reply: Reply) -> str:
        ended = reply.ended_by != "length"
        text = _spoken(self.opened + reply.text) + "\n" * ended
        if not self.final:
            return next(iter(maths.boxes(text)), "")
        # A chat template may have opened the thinking block, and a reply may think more than once.
        text = text.rpartition("</think>")[2].partition("<think>")[0]
        box = maths.last_box(text)
        return maths.stated(text) if box is None and ended else box or ""

    def is_settled(self, opening: str, answer: str) -> bool:
        return not self.final and bool(maths.boxes(_spoken(self.opened + opening)))


@dataclasses.dataclass(frozen=True)
class Imported(Grader):
    """The user's `function(reply, answer)`: true, false, or None for a reply that it cannot parse."""

    path: str

    @functools.cached_property
    def _loaded(self) -> tuple[Callable[[str, str], bool | None], str]:
        return sources.load(self.path)

    @property
    def function(self) -> Callable[[str, str], bool | None]:
        return self._loaded[0]

    def _code(self) -> str:
        return digest(super()._code(), self._loaded[1])

    def grade(self, reply: Reply, answer: str) -> Verdict:
        function = self.function
        try:
            result = function(reply.text, answer)
        except Exception as error:
            raise InputError(f"the grader {self.path} raised {error!r} on the reply {reply.text!r}") from error
        if result is not None and not (np.isscalar(result) and result in (True, False)):
            raise InputError(f"the grader {self.path} must return True, False or None, not {result!r}")
        return _judge(result is not None, bool(result), reply)
