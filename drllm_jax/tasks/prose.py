"""Marks the numbers in prose as formulas, so that Math-Verify, which picks the answer among them, reads each whole."""

import regex

from drllm_jax.tasks.quantities import CURRENCY, SCALES, UNIT_NAMES, respell

_MEASURES = sorted((name for name in UNIT_NAMES if name.isalpha() and name not in ("in", "am")), key=len, reverse=True)
_MEASURE = rf"(?:{'|'.join(_MEASURES)}|[kMGm](?:Wh?|J|V|Hz|N|Pa|B))\b"
_UNIT = regex.compile(rf"(?: ?(?:\\?%|[°€£¥¢]))?(?:[ /]?{_MEASURE}(?:\^\{{?[23]\}}?)?)*(?<! per)")
_SCALED_UNIT = regex.compile(rf"(?: ?(?:{'|'.join(SCALES)})\b)?{_UNIT.pattern}")
_NUMBER = (
    r"(?:\d+(?:,\d\d(?=,\d))*(?:,\d{3}(?!\d))*(?:\.\d+|,\d\d?(?![\d,])|(?::\d\d)+)?|\.\d+)"  # 1,250.5  2,74  8:30  .5
    r"(?:[eE][-+]?\d+|_\{?\d+\}?| \d+/\d+)?"  # an exponent, a base or a fraction
)
_GROUP = r"\{(?:[^{}]|\{[^{}]*\})*\}"
_ATOM = rf"(?:\\[dt]?frac{_GROUP}{_GROUP}|\\sqrt(?:{_GROUP}|\d+)|\\?sqrt\(\d+\)|(?:\\|(?<![a-z]))pi\b ?)"
_TERM = rf"-?(?:\\?{CURRENCY} ?-?)?(?:{_NUMBER}(?: ?{_ATOM})*|{_ATOM}+)(?:\^(?:{_GROUP}|-?\d+|\(-?\d+\)))?"
_TUPLE = rf"\((?:{_TERM}, ?)+{_TERM}\)"
_CALCULATION = rf"{_TERM}(?: ?(?:[+*/=x]|\\times |\\cdot |\\div ) ?{_TERM}| - {_TERM}|-{_TERM}(?= ?=))*"
_FORMULA = regex.compile(
    r"(?s)\$\$(?P<formula>.+?)\$\$|\\\[(?P<formula>.+?)\\\]|\\\((?P<formula>.+?)\\\)"
    # Between two prices lie words, which no formula holds outside a command.
    r"|(?<![\\\d])\$(?!(?:[^$\\]*? )?[a-z]{3,} )(?P<formula>(?:\\\$|[^$\n])+?)(?<!\\)\$(?!\d)"
    rf"|(?<![\w)]|\w\.(?=\d))(?P<formula>(?:{_TUPLE}|{_CALCULATION})(?:(?!{_MEASURE})[a-z]\b)?)"
)


def unit_opening(text: str) -> str:
    """The unit that `text` opens with, as LaTeX."""
    return _latex(_UNIT.match(respell(text)))


def _latex(unit: regex.Match[str] | None) -> str:
    return regex.sub(r"[ /]*\p{L}[\p{L} /]*", r"\\text{\g<0>}", unit[0] if unit else "")


def delimited(text: str) -> str:
    """`text` with each number and formula, and its unit, between `\\(` and `\\)`."""
    text, parts, position = respell(text), [], 0
    while found := _FORMULA.search(text, position):
        unit = _SCALED_UNIT.match(text, pos=found.end())
        before, formula = text[position : found.start()], " ".join(found["formula"].split())
        # As in "5 is the value of $x$".
        is_name = regex.fullmatch(r"\p{L}", formula) and regex.search(r"\d", text) and "Answer:" not in before
        parts += [before, formula if is_name else f"\\({formula}{_latex(unit)}\\)"]
        position = (unit or found).end()
    # Math-Verify would read the numbers of "In 2020, 15 came" as a list.
    return regex.sub(r"(?<=\\\)),(?= \\\((?:(?!\\\)).)*\\\) (?!and|or)\p{L})", ";", "".join(parts) + text[position:])
