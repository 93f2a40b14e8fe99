"""What Math-Verify lacks: the usual spellings of numbers, and the units that go with them."""

import unicodedata
from collections.abc import Callable
from typing import NamedTuple

import regex

# Each unit's spellings, with the one that stands for all first. A plural's s is added.
_UNITS = (
    "dollar $ usd|cent ¢|euro € eur|pound £ lb gbp|yen ¥|rupee ₹|percent % pct percentage|degree ° deg|radian rad"
    "|celsius C|fahrenheit F|kelvin K|mm millimeter millimetre|cm centimeter centimetre|m meter metre"
    "|km kilometer kilometre|inch in inches|foot ft feet|yard yd|mile mi|mg milligram|g gram|kg kilogram|ounce oz"
    "|ml mL milliliter millilitre|liter l L litre|gallon gal|ms millisecond|second s sec|minute min|hour h hr|day|week"
    "|month|year yr|square sq squared|cubic cu cubed|per /|am|pm|newton N|joule J|watt W|volt V|hertz Hz|mole mol|unit"
)
UNIT_NAMES = {
    spelling + plural: names[0]
    for names in map(str.split, _UNITS.split("|"))
    for spelling in names
    for plural in ("", "s")[: 1 + (len(spelling) > 1)]
} | {"mph": "mile per hour", "kph": "km per hour", "2": "square", "3": "cubic"}
SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_ONES = "one two three four five six seven eight nine"
_TEENS = "ten eleven twelve thirteen fourteen fifteen sixteen seventeen eighteen nineteen"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_BELOW_100 = f"zero {_ONES} {_TEENS}".split()
_BELOW_100 += [f"{tens} {ones}".strip() for tens in _TENS.split() for ones in ("", *_ONES.split())]
# After a number, these words change its value, or take it back.
_NOT_UNITS = regex.compile(
    r"(?i)\b(?:or|and|is|not|less|more|plus|minus|over|factorial|half|halves|(?:third|quarter|\w+th)s|pi|sqrt|infinity)\b"
    r"(?<!months|lengths|paths)"
)
_SYMBOLS = str.maketrans(
    {"\N{MINUS SIGN}": "-", "\N{EN DASH}": "-", "\N{MULTIPLICATION SIGN}": "\\times ", "·": "\\cdot ", "÷": "\\div "}
    | {"π": "\\pi ", "∞": "\\infty ", "≤": "\\le ", "≥": "\\ge ", "≠": "\\ne ", "±": "\\pm ", "≈": "\\approx "}
    | {"\N{UNION}": "\\cup ", "\N{FRACTION SLASH}": "/", "√": "\\sqrt"}
)
_TEXT = r"\\(?:text(?:normal|bf|it|rm)?|mbox|math(?:rm|bf|it)|boldsymbol|operatorname)\s*\{([^{}]*)\}"
_GAP = r"(?:\\[,;:! ]|~|\\q?quad(?![a-z]))"
CURRENCY = r"[$€£¥₹]"
_DEGREE = r"\^\s*\\circ|\^\s*\{\s*\\circ\s*\}|\\degree"
_THOUSANDS = rf"(?<![\d.]\d*)[1-9]\d{{0,2}}(?:(?:\s*\{{\s*,\s*\}}|,\\!\s*|{_GAP}|[ '])\d{{3}})+(?!\d|/\d)"
_DOTTED_THOUSANDS = r"(?<![\d.])[1-9]\d{0,2}(?:(?:\.\d{3})+,\d\d?|(?:\.\d{3}){2,})(?!\.?\d)"
_ENDING = r"(?:(?<=1\D*)st|(?<=2\D*)nd|(?<=3\D*)rd|th)"
_ORDINAL = rf"(?<=\d)(?:{_ENDING}\b|\^?\\text\{{{_ENDING}\}}|\^\{{(?:{_ENDING}|\\text\{{{_ENDING}\}})\}})"
_ALIGNED = r"(?s)(?:(?:\$\$|\\\[)\s*)?\\begin\{align[a-z*]*\}(?P<rows>.*?)\\end\{align[a-z*]*\}(?:\s*(?:\$\$|\\\]))?"


class Quantity(NamedTuple):
    value: str  # LaTeX
    unit: tuple[str, ...]


def respell(text: str) -> str:
    """Unicode and grouped digits as plain LaTeX. It suits prose as well as a formula."""
    # Normalisation would turn 2² into 22, and 3½ into 31/2.
    text = _rewritten(text, (r"[⁻⁰¹²³⁴-⁹]+", r"^{\g<0>}"), (r"[₀-₉]+", r"_{\g<0>}"), (r"[¼-¾⅐-⅞]", r"\\frac{\g<0>}"))
    return _rewritten(
        unicodedata.normalize("NFKC", text).translate(_SYMBOLS),
        (r"\\frac\{(\d+)/(\d+)\}(?!\s*\{)", r"\\frac{\1}{\2}"),
        (_DOTTED_THOUSANDS, lambda m: m[0].replace(".", "").replace(",", ".")),
        (_THOUSANDS, lambda m: regex.sub(r"\D", "", m[0])),
        (_ORDINAL, ""),
        (r"(?i)\bnegative (?=\d)", "-"),
        (_ALIGNED, lambda m: "\\[" + regex.sub(r"&|\\\\", " ", m["rows"]) + "\\]"),
    )


def _rewritten(text: str, *rules: tuple[str, str | Callable[[regex.Match[str]], str]]) -> str:
    for pattern, replacement in rules:
        text = regex.sub(pattern, replacement, text)
    return text


def unwrapped(text: str) -> str:
    return regex.sub(_TEXT, r"\1", text)


def read(answer: str, *, letters_as_unit: bool = False) -> Quantity:
    """Parts an answer into its value and its unit. Bare letters, as in `4t`, are variables unless told otherwise."""
    text = _rewritten(
        respell(answer),
        (rf"(?<!\\){_GAP}", lambda m: "" if m[0] == "\\!" else " "),
        (r"\s+", " "),
        (r"(?<=\d) ?\*\* ?(?=[\d(-])|(?<=[a-z)])\*\*(?=[\d(-])", "^"),  # x**2
        (_DEGREE, "°"),
        (r"\\%", "%"),
    ).strip()
    while (bare := _peeled(text)) != text:
        text = bare
    text = text.replace("\\$", "$")
    if not regex.search(r"(?<!\\[a-z]*)\p{L}|[<>!]|\\[lgn]e|,(?!\d{3})", text.rpartition("=")[0]):
        text = text.rpartition("=")[2].strip()  # a calculation stands for its result
    unit = ""
    if priced := regex.fullmatch(rf"((?:[a-zA-Z] ?= ?)?[-+]?) ?({CURRENCY}) ?([^$]+)", text):
        text, unit = priced[1] + priced[3], priced[2]
    text = _rewritten(
        text,
        (  # 2.5 million
            rf"(?i)(?<=[\d}}]) ?(\\text ?\{{ ?)?({'|'.join(SCALES)})\b",
            lambda m: f"\\times 10^{{{SCALES[m[2].lower()]}}}{m[1] or ''}",
        ),
        (r"(\\(?:sin|cos|tan|cot|sec|csc)) ?(\()?(\d+)°(?(2)\))", r"\1(\\frac{\3\\pi}{180})"),  # \sin 30°
        (r"\\text ?\{ *\}", ""),
    )
    text, suffix = _split_unit(text, letters_as_unit)
    words = regex.findall(r"\p{L}+|\S", regex.sub(r"[.^{}]|\\cdot", "", f"{unit} {suffix}"))
    names = " ".join(UNIT_NAMES.get(word) or UNIT_NAMES.get(_noun(word), _noun(word)) for word in words)
    return Quantity(_number(text.strip()), tuple(names.split()))


def _peeled(text: str) -> str:
    """Without one layer of delimiters, emphasis or closing punctuation."""
    wrapped = regex.fullmatch(
        rf"(?|\$\$?([^$]*(?:\\\$[^$]*)*)\$?\$|\\\((.*)\\\)|\\\[(.*)\\\]|\*+([^*].*?)\*+|`(.*)`|(.+?)(?:,|(?<!\.)\.)"
        rf"|(?:\\approx|=|\\displaystyle)(.+)|(?={_TEXT}$)[^{{]*\{{(?= ?\\?[-+$]?\d)(.*)\}})",
        text,
    )
    return (wrapped[2] or wrapped[1]).strip() if wrapped else text


def _noun(word: str) -> str:
    # A short symbol keeps its case: mW is not MW.
    is_symbol = len(word) <= 3 and (word.lower() not in UNIT_NAMES or word in ("Mm", "Mg", "Ms"))
    return word if is_symbol else word.lower().removesuffix("s")


def _split_unit(text: str, letters_as_unit: bool) -> tuple[str, str]:
    piece = rf"{_TEXT}|[%°$€£¥¢]|(?<![\\\p{{L}}])\p{{L}}++\.?"
    found = regex.fullmatch(
        rf"(?P<value>.*?(?:[\d}})]|\\pi)) ?(?P<unit>(?:{piece})(?:[ /]|\\cdot|\^ ?\{{?-?\d\}}?|{piece})*+)", text
    )
    # In a list, each item has its own unit.
    if not found or not regex.search(r"\d|\\pi", found["value"]) or regex.search("[°%]", found["value"]):
        return text, ""
    unit = unwrapped(found["unit"]).strip()
    first = regex.split(r"[^\p{L}]", found["unit"])[0]
    if text[found.end("value")] == " ":
        is_word = len(first) > 3 or first in UNIT_NAMES or (len(first) > 1 and first.lower() in UNIT_NAMES)
    else:
        is_word = len(first) > 1 and first.lower() in UNIT_NAMES
    is_variable = (first and not (is_word or letters_as_unit)) or unit in ("i", "e")
    if is_variable or _NOT_UNITS.search(unit) or regex.search(r"(?<![\^{-])\d|^(?:squared|cubed)", unit):
        return text, ""
    return found["value"], unit


def _number(text: str) -> str:
    """Spellings that Math-Verify would misread."""
    if named := regex.fullmatch(r"([a-zA-Z] ?=) ?([^=]+)", text):
        return named[1] + _number(named[2])
    if (words := unwrapped(text).strip().lower().replace("-", " ")) in _BELOW_100:
        return str(_BELOW_100.index(words))
    if regex.fullmatch(r"[-+]?[1-9]\d{0,2}(?:,\d\d)*(?:,\d{3})+(?:\.\d+)?(?: ?\\times.*)?", text):
        text = text.replace(",", "")
    text = _rewritten(
        text,
        (r"(?<=\d)\{,\}(?=\d)", "."),  # 3{,}5
        (r"^([-+]?[\d.]+)[eE]\+?(-?\d+)$", r"\1\\times 10^{\2}"),  # 1.6e-19
        (r"(?<=\d) ?x ?(?=10 ?\^)", r"\\times "),  # 1.6 x 10^19
        (r"\^ ?(-\d+)", r"^{\1}"),  # 10^-19
        (r"(?<=\b[a-zA-Z])'+", lambda m: f"_{{{len(m[0])}p}}"),  # f', which would lose its prime
        (r"(?<![\\a-zA-Z])(pi|sin|cos|tan|ln|log)(?![a-zA-Z])", r"\\\1 "),  # pi/3
        (r"\\?sqrt ?(?|\(((?:[^()]|\([^()]*\))*)\)|(\d+))", r"\\sqrt{\1}"),  # sqrt(12), √12
        (r"^(-?\d+) (\d+)/(\d+)$", r"\1\\frac{\2}{\3}"),  # 3 1/2
        # It would add the numbers of 2 3 and of 2(3), as in a mixed fraction.
        (r"^\d+(?: \d+)+$", lambda m: m[0].replace(" ", ", ")),
        (r"(?<![_^]\d*)(?<=\d) ?(?=\(|\\left\(|\\sqrt|\\d?binom)", r"\\cdot "),
        (r"^(-?\d*\.\d{,9}?)(\d{1,9}?)\2+ ?(?:\\[lc]?dots|\.\.\.)$", r"\1\\overline{\2}"),  # 0.166\ldots
        (r"(?<!\d)(\d{,99})\.(\d{,99})\\(?:overline|bar) ?\{(\d{1,99})\}", _repeating),  # 0.1\overline{6}
    )
    return text.removeprefix("+").replace("°", "^{\\circ}").replace("%", "\\%").strip()


def _repeating(decimal: regex.Match[str]) -> str:
    whole, fixed, period = decimal.groups()
    return (
        f"\\frac{{{int(whole + fixed + period) - int('0' + whole + fixed)}}}{{{'9' * len(period)}{'0' * len(fixed)}}}"
    )


def units_agree(a: tuple[str, ...], b: tuple[str, ...]) -> bool:
    """A unit may be left out, or a noun's adjective; `cm` is neither `m` nor `square cm`."""
    a, b = sorted((a, b), key=len)
    if not set(a) <= set(b):
        return False
    return a in ((), ("dollar",), ("degree",)) or _measures(a) == _measures(b)  # of $5 per hour, or 30°C


def _measures(unit: tuple[str, ...]) -> list[set[str]]:
    """The numerator's, then each denominator's."""
    return [set(part.split()) & set(UNIT_NAMES.values()) for part in regex.split(r"\bper\b", " ".join(unit))]
