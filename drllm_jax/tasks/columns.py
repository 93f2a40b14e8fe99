"""Which of a file's columns holds what: by the user's word, else by the usual names, else by what is in them."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence

from drllm_jax.errors import InputError
from drllm_jax.tasks.delimited import column_key
from drllm_jax.tasks.tables import Table
from drllm_jax.tasks.task import LETTERS


def _names(listed: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in listed.split(",") if name.strip())


_CONVERSATIONS = _names("messages, conversations, conversation, dialog, dialogue, chat")
_TEXTS = _names("text, content, document, body, passage")
_NAMED_LABELS = _names("label text, label name, class name, category name")
_CLASSES = _names("category, class, intent, sentiment, topic, tag, polarity, emotion, classification")
_PLAIN_LABELS = _names("label, labels, gold label, label id, class label, class index")
_SOLUTIONS = _names("solution, worked solution, rationale, reasoning, explanation")
# From the surest names to the vaguest. Two columns of one rank leave the file unclear.
_QUESTIONS = (
    ("question",),
    _names("prompt, instruction, problem, query"),
    ("text",),
    _names("sentence, input, review, utterance, message, tweet, comment, content, body, document, goal, ctx"),
)
_ANSWERS = (
    ("answer",),
    _names("answers, accepted answers, final answer, correct answer, answer key, answerkey, ground truth"),
    _NAMED_LABELS,
    (*_PLAIN_LABELS, *_names("completion, response, output, reply, target, ideal, gold, correct")),
    _CLASSES,
    _names("solution, summary, translation"),
)
# Columns that make one question together, in this order.
_PAIRS = tuple(
    tuple(pair.split("+"))
    for pair in _names(
        "context+question, passage+question, instruction+input, instruction+context, premise+hypothesis, "
        "sentence1+sentence2, question1+question2, text1+text2, text a+text b, question+sentence, "
        "title+text, title+content, title+body, title+description, subject+body, subject+message"
    )
)
_CHOICES = _names("choices, options, endings, answer choices, alternatives, candidates")
_ONE_CHOICE = re.compile(r"(option|opt|op|choice|answer|alternative|ending|sol|) ?\(?([a-z]|\d\d?)[.)]?")
_ALIASES = _names("aliases, answer aliases, accepted, accepted answers, answers")
_METADATA = re.compile(
    r"(.* )?(id|idx|index|uid|url|date|time|timestamp)|unnamed.*|source|meta|metadata|title|split|system"
)
_SAMPLE = 2000  # rows by which a column without a usual name is judged


@dataclasses.dataclass(frozen=True)
class Roles:
    """Column names as the file spells them. A role that no column has is empty."""

    question: tuple[str, ...] = ()  # joined by newlines
    answer: str = ""
    choices: tuple[str, ...] = ()
    accepted: str = ""
    solution: str = ""
    system: str = ""
    conversation: str = ""
    passage: str = ""

    @property
    def used(self) -> dict[str, tuple[str, ...]]:
        named = {role: names for role, names in vars(self).items() if names}
        return {role: (names,) if isinstance(names, str) else names for role, names in named.items()}

    @property
    def names_labels(self) -> bool:
        return column_key(self.answer) in (*_NAMED_LABELS, *_PLAIN_LABELS, *_CLASSES)

    def unused(self, table: Table) -> list[str]:
        taken = {column_key(name) for names in self.used.values() for name in names}
        return [name for name in table.columns if column_key(name) not in taken]


def expected(given: Mapping[str, str]) -> set[str]:
    """The names by which a header is known."""
    usual = {name for rank in (*_QUESTIONS, *_ANSWERS, *_PAIRS, _CHOICES, _CONVERSATIONS, _TEXTS) for name in rank}
    return usual | {column_key(name) for listed in given.values() for name in (listed, *_names(listed))}


def find(table: Table, given: Mapping[str, str], *, is_text: bool) -> Roles:
    """`given` is `data.columns`, in which a role's own name leaves the choice open."""
    spelled = {column_key(name): name for name in table.columns}
    stated = {
        role: (listed,) if column_key(listed) in spelled else _names(listed)
        for role, listed in given.items()
        if listed != role
    }

    def first(names: Sequence[str], taken: Sequence[str] = ()) -> str:
        return next((spelled[name] for name in names if name in spelled and spelled[name] not in taken), "")

    is_chat = str(table.rows[0].get(first(_CONVERSATIONS))).startswith("[") and first(_CONVERSATIONS)
    if is_chat and not stated.get("question") and "answer" not in spelled:
        return Roles(conversation=first(_CONVERSATIONS), system=first(["system"]))
    choices = stated.get("choices", (first(_CHOICES),) if first(_CHOICES) else _choice_columns(spelled))
    question = stated.get("question") or _pair(spelled)
    answers = stated.get("answer") or _ranked(_ANSWERS, spelled, question)
    questions = question[:1] or _ranked(_QUESTIONS, spelled, answers)
    others = [name for name in table.columns if not _METADATA.fullmatch(column_key(name))]
    others = [name for name in others if name not in (*question, *questions, *answers, *choices)]
    passage = first(_TEXTS) if "question" not in stated else question[0] if len(question) == 1 else ""
    is_asked_for = is_text and not stated.get("answer") and (not answers or passage in (*question, *questions))
    if passage and (is_asked_for or not (answers or others or choices)):
        return Roles(passage=passage)
    # What a column holds suggests its role, and settles it only if no other column is left over.
    has_spare = len(others) > (not answers) + (not questions)
    unsure = {role for role, found in (("question", questions), ("answer", answers)) if has_spare and not found}
    if not answers:
        answers = _judged(table, others, lambda cells: 2 <= len(set(cells)) <= len(cells) / 2 and not _is_prose(cells))
    if not questions:
        questions = _judged(table, [name for name in others if name not in answers], _is_prose)
    candidates = {"question": questions, "answer": answers}
    if open_roles := {role: found for role, found in candidates.items() if len(found) != 1 or role in unsure}:
        raise _unclear(table, open_roles, may_be_text=bool(passage))
    question, answer = question or questions, answers[0]
    return Roles(
        question,
        answer,
        tuple(name for name in choices if name not in (*question, answer)),
        accepted=first(_ALIASES, [answer]),
        solution=first(_SOLUTIONS, [*question, answer]),
        system=first(["system", "system prompt"]) if column_key(answer) != "answer" else "",
    )


def _ranked(ranks: Sequence[Sequence[str]], spelled: Mapping[str, str], taken: Sequence[str]) -> tuple[str, ...]:
    """The columns of the surest rank that has any."""
    free = {key: name for key, name in spelled.items() if key not in map(column_key, taken)}
    return next(filter(None, (tuple(free[key] for key in rank if key in free) for rank in ranks)), ())


def _pair(spelled: Mapping[str, str]) -> tuple[str, ...]:
    if {"question", "answer"} <= spelled.keys():  # these two say it all
        return ()
    return next((tuple(spelled[key] for key in pair) for pair in _PAIRS if spelled.keys() >= set(pair)), ())


def _choice_columns(spelled: Mapping[str, str]) -> tuple[str, ...]:
    """A run such as A, B, C or option_1, option_2."""
    runs: dict[str, dict[str, str]] = {}
    for key, name in spelled.items():
        if found := _ONE_CHOICE.fullmatch(key):
            runs.setdefault(found[1], {})[found[2]] = name
    for run in runs.values():
        for marks in (LETTERS.lower(), map(str, range(100)), map(str, range(1, 100))):
            wanted = list(marks)[: len(run)]
            if len(run) > 1 and run.keys() == set(wanted):
                return tuple(run[mark] for mark in wanted)
    return ()


def _is_prose(cells: Sequence[str]) -> bool:
    return len(set(cells)) > len(cells) / 2 < sum(" " in cell or not cell.isascii() for cell in cells)


def _judged(table: Table, names: Sequence[str], fits: Callable[[list[str]], bool]) -> tuple[str, ...]:
    # Files are often sorted by class, so the sample spans them.
    rows = table.rows[:: max(len(table.rows) // _SAMPLE, 1)]
    cells = {name: [str(row.get(name)).strip() for row in rows] for name in names}
    if any(name in cells[name] for name in names):
        raise InputError(f"{table.location} seems to have no header; add a first line such as text,label")
    return tuple(name for name in names if fits(cells[name]))


def _unclear(table: Table, open_roles: Mapping[str, Sequence[str]], *, may_be_text: bool) -> InputError:
    """One message with every flag that is needed, and each role's likely columns."""
    remedy = "add " + " and ".join(
        f"--config.data.columns.{role}=NAME" + (f" (perhaps {' or '.join(found)})" if found else "")
        for role, found in open_roles.items()
    )
    if may_be_text and "answer" in open_roles:
        remedy += ", or --config.prompt.grader=perplexity if it is plain text"
    elif len(table.columns) == 1:
        remedy = "it needs columns such as text,label or question,answer, or the one column text"
    listed = ", ".join(repr(name[:40]) for name in table.columns[:12])
    return InputError(f"{table.location}: its columns ({listed}) leave the task unclear; {remedy}")
