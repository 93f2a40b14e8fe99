"""Finding and comparing mathematical answers. Math-Verify does its part in a worker process, `symbolic.py`."""

import atexit
import contextlib
import functools
import json
import os
import pathlib
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from typing import Any

import regex

from drllm_jax.tasks import prose, quantities

CPU_SECONDS = 5.0  # for one comparison
_LOCK = threading.Lock()
_INTEGER = regex.compile(r"-?\d+", regex.ASCII)
_INTEGERS = regex.compile(r"-?\d+(?: ?, ?-?\d+)*", regex.ASCII)
_COMMAND = r"\\(?:boxed|fbox|framebox)"
_BOX = regex.compile(
    rf"{_COMMAND}(?:\s*\{{|(?: +|(?=\d))(?P<bare>(?!\{{)(?:(?!{_COMMAND})[^\s$])+?)[.,]?(?=[\s$]|\\[)\]]))"
)
# What a prompt puts in the box that it asks for.
_PLACEHOLDER = regex.compile(
    r"(?i)[\s.…?_<>\[\]]*(?:\\[lc]?dots|(?:your |the |final )*(?:answer|result)(?: here)?)?[>\]]?"
)
_BETWEEN_PARTS = regex.compile(
    r"(?=.*(?:[,;]|\b(?:and|or)\b))(?:[\s$,;*{}]|\\text|\\q?quad|\\[()\[\] ]|and|or|\w ?=)*+", regex.S
)
_ANNOUNCEMENT = r"(?i)(?:\banswer\b(?: to [^.\n]{0,60}?)?[\s*]*(?:is\b(?! not\b):?|[:=])|####)"
_PROSE = regex.compile(r"(?<![\\{\p{L}])\p{L}{2,}[ :,]|\n|(?:\$.*\$|\\\)) *[^.\s]")
_BASE = regex.compile(r"\(?(-?(?:[\dA-F.]{2,}|\d[\da-f.]*))\)?(?:_ ?\{? ?| \(?base )(\d+|[a-z]{3,}) ?[})]?")
_WORDS = regex.compile(r"(?!.*\b(?:and|or)\b)\p{L}{3,}(?: \p{L}+)*")
_SUBSCRIPT = regex.compile(r"\d_\{?(\d+)")
_CLOCK = regex.compile(r"0?(\d?\d(?::[0-5]\d)+)")


def _boxes(text: str) -> Iterator[tuple[str, int, int]]:
    """Each box's contents, start and end, up to the first box that stays open."""
    end = 0
    while opening := _BOX.search(text, end):
        contents, end, depth = opening["bare"], opening.end(), 1
        for brace in regex.finditer(r"\\.|[{}]", "" if contents else text, pos=end):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if depth == 0:
                contents, end = text[end : brace.start()].strip(), brace.end()
                break
        if contents is None:
            return
        if not _PLACEHOLDER.fullmatch(quantities.unwrapped(contents)):
            yield contents, opening.start(), end


def boxes(text: str) -> list[str]:
    """The contents of each closed `\\boxed{}`."""
    return [contents for contents, _, _ in _boxes(text)]


def last_box(text: str) -> str | None:
    """The last box, with those listed just before it, as in `\\boxed{2} or \\boxed{9}`. Empty if it stays open."""
    parts: list[str] = []
    previous = 0
    for contents, start, end in _boxes(text):
        parts = [*parts, contents] if _BETWEEN_PARTS.fullmatch(text[previous:start]) else [contents]
        previous = end
    if regex.search(r"\\boxed\s*\{(?:[^{}]|\{[^{}]*\}?)*+\Z", text, pos=previous):
        return ""
    if len(parts) == 1 and regex.fullmatch(r"-?[\d.,]+", parts[0]):
        return parts[0] + prose.unit_opening(regex.sub(r"^(?:\$|\\\))", "", text[previous:]))
    return ", ".join(dict.fromkeys(parts)) or None


def marked(solution: str) -> str | None:
    """What follows a closing `####`, as in GSM8K."""
    found = regex.search(r"(?<!\S)####[ \t]*([^\s#][^\n]*?)\s*\Z", solution)
    return found[1] if found else None


@functools.lru_cache(maxsize=2**16)
def final_answer(solution: str) -> str:
    """A gold answer without the worked solution around it, if there is one."""
    text = marked(solution) or solution
    announced = regex.search(rf"(?r){_ANNOUNCEMENT}\s*(\S[^\n]*?)\.?\s*\Z", text)
    return ", ".join(dict.fromkeys(boxes(text + "\n"))) or (announced[1] if announced else text.strip())


def stated(text: str) -> str:
    """The answer of a reply without a box: the last one announced, or else the last number or formula."""
    text = regex.sub(rf"{_COMMAND}\s*(\{{(?:[^{{}}]|(?1))*\}})", "", text)  # only placeholders are left
    *earlier, last = regex.split(_ANNOUNCEMENT, text)
    if not _PROSE.search(last.strip()) and regex.search(r"\d|\\|^\W*[\w-]+\W*$", last):
        return last.strip()  # a formula or a word, with nothing around it
    if earlier:
        if word := regex.match(r"[\s*]*([\p{L}-]+)\**\.\s", last):
            return word[1]
        last = regex.sub(r"^[^.,\n$\\]*[+*/-][^.,\n$\\]*=", "", last)  # the working, in "2 cats + 3 cats = 5 cats"
    # Math-Verify takes any "answer" for an announcement, so it is shown the last real one alone.
    parts = [" ".join(earlier), last] if earlier else [last]
    text = prose.delimited("Answer:".join(regex.sub("(?i)answer", "", part) for part in parts))
    return _ask("extract", text) if "\\(" in text else ""


@functools.lru_cache(maxsize=2**16)
def equivalent(gold: str, guess: str) -> bool:
    """Raises TimeoutError if the comparison uses up its CPU time."""
    a, b = quantities.read(gold), quantities.read(guess)
    # Beside an answer in metres, the m of 5m is a unit and not a variable.
    if a.unit and not b.unit:
        b = quantities.read(guess, letters_as_unit=True)
    elif b.unit and not a.unit and (lettered := quantities.read(gold, letters_as_unit=True)).unit:
        a = lettered
    if not quantities.units_agree(a.unit, b.unit):
        return False
    if _same_value(a.value, b.value):
        return True
    shares = [f"\\frac{{{one.value}}}{{100}}" if one.unit else one.value for one in (a, b)]
    return a.unit + b.unit == ("percent",) and _same_value(*shares)


def _same_value(gold: str, guess: str) -> bool:
    """Decides by itself where Math-Verify would overlook a difference, or is not needed."""
    if ("=" in gold) != ("=" in guess):
        gold, guess = (regex.sub(r"^[a-zA-Z] ?= ?(?=[^=]*$)", "", text) for text in (gold, guess))
    if regex.fullmatch(r"-?\d*\.\d+ -?\d+,\d+|-?\d+,\d+ -?\d*\.\d+", f"{gold} {guess}"):
        gold, guess = gold.replace(",", "."), guess.replace(",", ".")  # beside a decimal, 2,5 is no list
    if gold == guess:
        return True
    a, b = (quantities.unwrapped(text).strip() for text in (gold, guess))
    if _INTEGERS.fullmatch(a) and _INTEGERS.fullmatch(b):  # to Math-Verify, 1, 1, 2 is the set 1, 2
        return sorted(map(_unpadded, _INTEGER.findall(a))) == sorted(map(_unpadded, _INTEGER.findall(b)))
    based = [_BASE.fullmatch(text) for text in (a, b)]
    if any(based):
        (digits, base), (other_digits, other_base) = (
            found.groups() if found else (text, "") for found, text in zip(based, (a, b), strict=True)
        )
        # A question that asks for a base has named it, so the reply need not.
        bases = [quantities.read(name).value for name in (base or "10", other_base or base)]
        return bases[0] == bases[1] and _unpadded(digits) == _unpadded(other_digits)
    if set(_SUBSCRIPT.findall(a)) - set(_SUBSCRIPT.findall(b)) and _SUBSCRIPT.search(b):
        return False  # Math-Verify drops the base of a number inside a formula
    if (time := _CLOCK.fullmatch(a)) and (other_time := _CLOCK.fullmatch(b)):
        return time[1] == other_time[1]
    if _WORDS.fullmatch(a) and _WORDS.fullmatch(b):
        return a.casefold() == b.casefold()  # and not as products of variables
    if a != b and a.casefold() == b.casefold() and regex.search(r"[\d\\]", a) and not regex.search(r"\p{L}{3} ", a):
        return False  # 2R is not 2r
    return _ask("compare", gold, guess)


def _unpadded(digits: str) -> str:
    return regex.sub(r"^-(?=0+$)|(?<=^-?)0+(?=\w)", "", digits).upper()


def _ask(function: str, *arguments: str) -> Any:
    request = json.dumps([CPU_SECONDS, function, *arguments])
    with _LOCK:
        for _ in range(2):  # a worker that something else has killed says nothing about the answer
            worker, line = _worker(), ""
            assert worker.stdin and worker.stdout
            try:
                with contextlib.suppress(BrokenPipeError):
                    print(request, file=worker.stdin, flush=True)
                line = worker.stdout.readline()
            finally:
                if not line:  # also after Ctrl-C, or its late reply would be taken for the next one
                    _stop(worker)
                    _worker.cache_clear()
            if line:
                return json.loads(line)
            if worker.returncode == -signal.SIGPROF:
                raise TimeoutError
    raise OSError(f"the maths grader's process ended with status {worker.returncode}; is math-verify installed?")


@functools.cache
def _worker() -> subprocess.Popen[str]:
    worker = subprocess.Popen(
        [sys.executable, "-P", pathlib.Path(__file__).with_name("symbolic.py")],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"PYTHONHASHSEED": "0"},  # the order of SymPy's sets steers its simplification
        start_new_session=True,  # out of Ctrl-C's reach
    )
    atexit.register(_stop, worker)
    return worker


def _stop(worker: subprocess.Popen[str]) -> None:
    if worker.returncode is None:
        worker.kill()
        worker.communicate()
