"""The worker process in which Math-Verify extracts, parses and compares. `maths.py` runs this file as a script.

Math-Verify's own limit is on wall time, so a busy machine would change verdicts, and it cannot interrupt every
computation. Here the kernel ends the process once a request has used its share of CPU time.
"""

import json
import logging
import signal
import sys
from typing import Any

import math_verify
import sympy
from math_verify import grader

# An approximation agrees to six decimals and to six significant digits.
_ABSOLUTE, _RELATIVE = sympy.Rational(5, 10**7), sympy.Rational(5, 10**6)
_FLOAT_NOISE = sympy.Rational(1, 10**15)
_DIGITS = 60
_compare_matrices, _compare_solutions = grader.sympy_numeric_eq, grader.sympy_solve_and_compare


def _config(*, normalise: bool) -> list[math_verify.LatexExtractionConfig]:
    # LaTeX only, since the other parser calls eval. Its unit stripping would make 4t equal 4s.
    rules = math_verify.LatexNormalizationConfig(
        basic_latex=normalise, malformed_operators=normalise, nits=normalise, boxed="all", units=False
    )
    return [math_verify.LatexExtractionConfig(normalization_config=rules)]


def extract(prose: str) -> str:
    """The formula that `prose` gives as its answer, as written there."""
    found = math_verify.parse(prose, _config(normalise=False), extraction_mode="first_match", parsing_timeout=None)
    return found[-1] if found and isinstance(found[-1], str) else ""


def compare(gold: str, guess: str) -> bool:
    # Delimited, or a bare 2\sqrt{3} would be read as 2.
    parsed = [
        math_verify.parse(f"$${text} $$", _config(normalise=True), extraction_mode="first_match", parsing_timeout=None)
        for text in (gold, guess)
    ]
    return bool(math_verify.verify(*parsed, allow_set_relation_comp=True, timeout_seconds=None))


def _numerically_equal(a: Any, b: Any, *precision: int) -> bool:
    """Takes the place of Math-Verify's test, whose tolerance is absolute: to it, all tiny numbers are equal."""
    if not (isinstance(a, sympy.Expr) and isinstance(b, sympy.Expr)) or a.is_Matrix or b.is_Matrix:
        return _compare_matrices(a, b, *precision)
    has_decimals = a.has(sympy.Float) or b.has(sympy.Float)
    a, b = (x.xreplace({f: sympy.Rational(str(f)) for f in x.atoms(sympy.Float)}).doit() for x in (a, b))
    if a == b or a.free_symbols or b.free_symbols:
        return a == b or sympy.expand(a - b) == 0
    if a.is_Rational and b.is_Rational and not has_decimals:
        return False
    error, size = abs(a.n(_DIGITS) - b.n(_DIGITS)).n(), abs(a.n(_DIGITS)).n()
    if not (error.is_finite and size.is_finite):
        return False
    if not has_decimals:
        return bool(error <= size * sympy.Rational(10) ** (10 - _DIGITS))
    return bool(error <= min(_ABSOLUTE, size * (_FLOAT_NOISE if _is_short(a) or _is_short(b) else _RELATIVE)))


def _is_short(number: sympy.Expr) -> bool:
    """Whether four significant digits write it exactly, so that nobody approximates it."""
    return bool(number.is_Rational and sympy.Rational(str(number.n(_DIGITS).n(4))) == number)


def _same_solutions(a: Any, b: Any, *precision: int) -> bool:
    """To Math-Verify, any two equations that it finds no solution of are equal."""
    return bool(sympy.solve(a, a.free_symbols) != [] and _compare_solutions(a, b, *precision))


def _serve() -> None:
    logging.disable()
    grader.sympy_numeric_eq, grader.sympy_solve_and_compare = _numerically_equal, _same_solutions
    replies, sys.stdout = sys.stdout, sys.stderr
    compare("\\frac{1}{2}", "x^2 + \\sqrt{2}")  # slow imports, off the clock
    for line in sys.stdin:
        seconds, function, *arguments = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, seconds)
        result = extract(*arguments) if function == "extract" else compare(*arguments)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(result), file=replies, flush=True)


if __name__ == "__main__":
    _serve()
