"""What Math-Verify lacks: the usual spellings of numbers, and the units that go with them."""

import unicodedata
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
_NAMES = {
    spelling + plural: names[0]
    for names in map(str.split, _UNITS.split("|"))
    for spelling in names
    for plural in ("", "s")[: 1 + (len(spelling) > 1)]
} | {"mph": "mile per hour", "kph": "km per hour", "2": "square", "3": "cubic"}
_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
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
_SIGN = r"[$€£¥₹]"
_DEGREE = r"\^\s*\\circ|\^\s*\{\s*\\circ\s*\}|\\degree"
_THOUSANDS = rf"(?<![\d.]\d*)[1-9]\d{{0,2}}(?:(?:\s*\{{\s*,\s*\}}|,\\!\s*|{_GAP}|[ '])\d{{3}})+(?!\d|/\d)"
_DOTTED_THOUSANDS = r"(?<![\d.])[1-9]\d{0,2}(?:(?:\.\d{3})+,\d\d?|(?:\.\d{3}){2,})(?!\.?\d)"
_ALIGNED = r"(?s)(?:(?:\$\$|\\\[)\s*)?\\begin\{align[a-z*]*\}(?P<rows>.*?)\\end\{align[a-z*]*\}(?:\s*(?:\$\$|\\\]))?"


class Quantity(NamedTuple):
    value: str  # LaTeX
    unit: tuple[str, ...]


def respell(text: str) -> str:
    """Unicode and grouped digits as plain LaTeX. It suits prose as well as a formula."""
    text = regex.sub(r"[⁻⁰¹²³⁴-⁹]+", r"^{\g<0>}", text)
    text = regex.sub(r"[₀-₉]+", r"_{\g<0>}", text)
    text = regex.sub(r"[¼-¾⅐-⅞]", lambda m: "\\frac{%s}{%s}" % tuple(regex.findall(r"\d+", _nfkc(m[0]))), text)  # noqa: UP031
    text = _nfkc(text).translate(_SYMBOLS)
    text = regex.sub(_DOTTED_THOUSANDS, lambda m: m[0].replace(".", "").replace(",", "."), text)
    text = regex.sub(r"(?<=\d)(?:\^\{?)?(?:\\text\{)?(?:st|nd|rd|th)\b\}*(?=\W|$)", "", text)
    text = regex.sub(r"(?i)\bnegative (?=\d)", "-", text)
    text = regex.sub(_ALIGNED, lambda m: "\\[" + regex.sub(r"&|\\\\", " ", m["rows"]) + "\\]", text)
    return regex.sub(_THOUSANDS, lambda m: regex.sub(r"\D", "", m[0]), text)


def _nfkc(text: str) -> str:
    return unicodedata.normalize("NFKC", text)


def unwrapped(text: str) -> str:
    return regex.sub(_TEXT, r"\1", text)


def read(answer: str, *, letters_as_unit: bool = False) -> Quantity:
    """Parts an answer into its value and its unit. Bare letters, as in `4t`, are variables unless told otherwise."""
    text = regex.sub(rf"(?<!\\){_GAP}", lambda m: "" if m[0] == "\\!" else " ", respell(answer))
    text = regex.sub(r"(?<=\d)\s*\*\*\s*(?=[\d(-])|(?<=[a-z)])\*\*(?=[\d(-])", "^", " ".join(text.split()))
    text = regex.sub(_DEGREE, "°", text).replace("\\%", "%")
    while (bare := _peeled(text)) != text:
        text = bare
    text = text.replace("\\$", "$")
    if not regex.search(r"(?<!\\[a-z]*)\p{L}|[<>!]|\\[lgn]e|,(?!\d{3})", text.rpartition("=")[0]):
        text = text.rpartition("=")[2].strip()  # a calculation stands for its result
    unit = ""
    if priced := regex.fullmatch(rf"((?:[a-zA-Z] ?= ?)?[-+]?) ?({_SIGN}) ?([^$]+)", text):
        text, unit = priced[1] + priced[3], priced[2]
    text = regex.sub(
        rf"(?i)(?<=[\d}}]) ?(\\text ?\{{ ?)?({'|'.join(_SCALES)})\b",
        lambda m: f"\\times 10^{{{_SCALES[m[2].lower()]}}}{m[1] or ''}",
        text,
    )
    text = regex.sub(r"(\\(?:sin|cos|tan|cot|sec|csc)) ?(\()?(\d+)°(?(2)\))", r"\1(\\frac{\3\\pi}{180})", text)
    text, suffix = _split_unit(regex.sub(r"\\text ?\{ *\}", "", text), letters_as_unit)
    words = regex.findall(r"\p{L}+|\S", regex.sub(r"[.^{}]|\\cdot", "", f"{unit} {suffix}"))
    names = " ".join(_NAMES.get(word) or _NAMES.get(_noun(word), _noun(word)) for word in words)
    return Quantity(_number(text.strip()), tuple(names.split()))


def _peeled(text: str) -> str:
    """Without one layer of delimiters, emphasis or closing punctuation."""
    wrapped = regex.fullmatch(
        rf"(?|\$\$?([^$]*(?:\\\$[^$]*)*)\$?\$|\\\((.*)\\\)|\\\[(.*)\\\]|\*+([^*].*?)\*+|`(.*)`|(.+?)[.,]"
        rf"|(?:\\approx|=|\\displaystyle)(.+)|(?={_TEXT}$)[^{{]*\{{(?= ?\\?[-+$]?\d)(.*)\}})",
        text,
    )
    return (wrapped[2] or wrapped[1]).strip() if wrapped else text


def _noun(word: str) -> str:
    # A short symbol keeps its case: mW is not MW.
    return word if len(word) <= 3 and word.lower() not in _NAMES else word.lower().removesuffix("s") or word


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
    is_word = len(first) > 1 and (first.lower() in _NAMES or (len(first) > 3 and text[found.end("value")] == " "))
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
    text = regex.sub(r"(?<=\d)\{,\}(?=\d)", ".", text)
    text = regex.sub(r"^([-+]?[\d.]+)[eE]\+?(-?\d+)$", r"\1\\times 10^{\2}", text)
    text = regex.sub(r"(?<=\d) ?x ?(?=10 ?\^)", r"\\times ", text)
    text = regex.sub(r"(?<=\b[a-zA-Z])'+", lambda m: f"_{{{len(m[0])}p}}", text)  # or f' would be read as f
    text = regex.sub(r"\^ ?(-\d+)", r"^{\1}", text)
    text = regex.sub(r"(?<![\\a-zA-Z])(pi|sin|cos|tan|ln|log)(?![a-zA-Z])", r"\\\1 ", text)
    text = regex.sub(r"\\?sqrt ?(?|\(((?:[^()]|\([^()]*\))*)\)|(?<= ?sqrt)(\d+))", r"\\sqrt{\1}", text)
    text = regex.sub(r"^(-?\d+) (\d+)/(\d+)$", r"\1\\frac{\2}{\3}", text)
    # Math-Verify adds a number to one that follows it, as in a mixed fraction.
    text = regex.sub(r"^\d+(?: \d+)+$", lambda m: m[0].replace(" ", ", "), text)
    text = regex.sub(r"(?<![_^]\d*)(?<=\d) ?(?=\(|\\left\(|\\sqrt|\\d?binom)", r"\\cdot ", text)
    text = regex.sub(r"(?<!\d)(\d{,99})\.(\d{,99})\\(?:overline|bar) ?\{(\d{1,99})\}", _repeating, text)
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
    return [set(part.split()) & set(_NAMES.values()) for part in regex.split(r"\bper\b", " ".join(unit))]


_KNOWN = "|".join(sorted((name for name in _NAMES if name.isalpha() and name not in ("in", "am")), key=len)[::-1])
_KNOWN += "|[kMGm](?:Wh?|J|V|Hz|N|Pa|B)"
_UNIT = rf"(?: ?(?:{'|'.join(_SCALES)})\b)?(?: ?(?:\\?%|[°€£¥¢]))?(?:[ /]?(?:{_KNOWN})\b(?:\^\{{?[23]\}}?)?)*"
_DIGITS = (
    r"(?:\d+(?:,\d\d(?=,\d))*(?:,\d{3}(?!\d))*(?:\.\d+|,\d\d?(?![\d,])|(?::\d\d)+)?|\.\d+)"
    r"(?:[eE][-+]?\d+|_\{?\d+\}?| \d+/\d+)?"
)
_GROUP = r"\{(?:[^{}]|\{[^{}]*\})*\}"
_ATOM = rf"(?:\\[dt]?frac{_GROUP}{_GROUP}|\\sqrt(?:{_GROUP}|\d+)|\\?sqrt\(\d+\)|(?:\\|(?<![a-z]))pi\b ?)"
_TERM = rf"-?(?:\\?{_SIGN} ?-?)?(?:{_DIGITS}(?: ?{_ATOM})*|{_ATOM}+)(?:\^(?:{_GROUP}|-?\d+|\(-?\d+\)))?"
_FORMULA = regex.compile(
    r"(?s)\$\$(?P<latex>.+?)\$\$|\\\[(?P<latex>.+?)\\\]|\\\((?P<latex>.+?)\\\)"
    # Between two prices lie words, which no formula holds outside a command.
    r"|(?<![\\\d])\$(?!(?:[^$\\]*? )?[a-z]{3,} )(?P<latex>(?:\\\$|[^$\n])+?)(?<!\\)\$(?!\d)"
    rf"|(?<![\w)]|\w\.(?=\d))(?P<plain>(?:\((?:{_TERM}, ?)+{_TERM}\)|{_TERM}(?: ?(?:[+*/=x]|\\times |\\cdot |\\div )"
    rf" ?{_TERM}| - {_TERM}|-{_TERM}(?= ?=))*)(?:(?!(?:{_KNOWN})\b)[a-z]\b)?)"
)


def delimited(prose: str) -> str:
    """Prose in which each number and formula, whole and with its unit, stands between `\\(` and `\\)`."""
    prose, parts, position = respell(prose), [], 0
    while found := _FORMULA.search(prose, position):
        unit = regex.match(_UNIT, prose, pos=found.end())
        assert unit
        words = regex.sub(r" per$", "", unit[0])  # of something that is no unit
        formula = " ".join((found["latex"] or found["plain"]).split())
        before = prose[position : found.start()]
        # As in "5 is the value of $x$".
        is_name = regex.fullmatch(r"\p{L}", formula) and regex.search(r"\d", prose) and "Answer:" not in before
        suffix = regex.sub(r"[ /]*\p{L}[\p{L} /]*", r"\\text{\g<0>}", words)
        parts += [before, formula if is_name else f"\\({formula}{suffix}\\)"]
        position = unit.end()
    return "".join(parts) + prose[position:]
