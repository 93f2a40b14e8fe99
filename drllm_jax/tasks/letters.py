"""Where a reply gives an option's letter as its answer.

The patterns that read a reply's opening look at nothing that they do not consume. So once one has matched, or has
failed even to match in part, no further text can change that.
"""

import regex

_OPEN = r"""(?:[\s*_$`"'(\[#]|\\[(\[]|\\(?:boxed|text|textbf|mathrm|mathbf)\{)*"""
_CLOSE = r"""(?:[*_$`")\]}]|\\[)\]])"""
_RIGHT = r"(?:final|correct|right|best)"
_OPTION = r"(?:option|choice|letter)"
_ANNOUNCED = rf"(?i:(?:{_RIGHT} )?answer|{_RIGHT} {_OPTION})(?i:\**(?: is| would be)|\**:| =| -)"
_NAMED = rf"{_OPEN}(?:(?i:{_OPTION})[ :]{_OPEN})?"
_TAIL = r"(?P<tail>[^\p{L}\p{N}'\u2019\ufffd])"
_LETTER = rf"(?P<letter>[A-Za-z]){_TAIL}"
_LEAD = rf"{_OPEN}+(?P<announced>(?i:the )?(?:{_ANNOUNCED}:?|(?i:answer) ))?{_NAMED}"
_OPENING = regex.compile(_LEAD + _LETTER)
_LATER = regex.compile(
    rf"(?P<announced>\b{_ANNOUNCED}:?|\\boxed\{{){_NAMED}{_LETTER}"
    rf"|(?<![\w']){_LETTER}(?=[^\w.]*is (?:the )?(?:{_RIGHT}|answer)\b)"
)

# What follows a letter. A hedge or a denial takes it back.
_OTHER = rf"{_NAMED}(?:[B-HJ-Z]\W|[AI](?:[^\w ]| \W| (?:and|or|is|are)\W))"
_TAKEN_BACK = (
    rf"{_CLOSE}*(?:,? (?:or|nor)\W|(?:, and|,| and| ?[/&]){_OTHER}|\?"
    r"| (?:(?:is|was|seems|would be) (?:not|wrong|incorrect|false)|isn't|cannot|can't)\W)"
)
_AFTER_A_LIST_ITEM = r"[.):][^\n]*\n+\(?B[.):]"
_SET_APART = (
    rf"{_CLOSE}+[^\w]|[.:,;!]|[ \t\r]*\n| [-(\u2013\u2014]| (?:because|since)\W| is (?:the )?(?:{_RIGHT}|answer)\W"
)


def opening(text: str, *, ended: bool, lists: bool) -> tuple[str | None, bool]:
    """The letter that `text` opens with as its answer, and whether more text could still change that.

    With `lists`, an `A.` that a line with `B.` follows is an echo of the options.
    """
    text = text + "\n\n" if ended else text
    found = _OPENING.match(text, partial=not ended)
    if not found or found.partial:
        return None, bool(found)
    return _given(found, ended, lists)


def may_open_with(text: str, letter: str) -> bool:
    """Whether some reply that begins with `text` has `letter` as the first that it could give."""
    return bool(regex.match(rf"{_LEAD}(?i:{regex.escape(letter)}){_TAIL}", text, partial=True))


def announced(text: str) -> str | None:
    """The last letter that a whole reply calls its answer."""
    letters = [_given(found, True, False)[0] for found in _LATER.finditer(text + "\n\n")]
    return next(filter(None, reversed(letters)), None)


def _given(found: regex.Match[str], ended: bool, lists: bool) -> tuple[str | None, bool]:
    letter = found["letter"]
    against, needed = _TAKEN_BACK, _SET_APART
    if letter.islower():
        against += r"|\.\w"  # e.g., i.e.
    elif letter not in ("I" if found["announced"] else "AI"):  # "A plant needs" and "I think" are prose
        needed += "| "
    if lists and letter == "A" and not found["announced"]:
        against += f"|{_AFTER_A_LIST_ITEM}"
    refusal, support = (
        regex.match(pattern, found.string, pos=found.start("tail"), partial=not ended) for pattern in (against, needed)
    )
    if (refusal and not refusal.partial) or not support:
        return None, False
    return letter.upper(), bool(refusal or support.partial)
