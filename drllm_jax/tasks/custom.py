"""A user's own files as a task: their rows become examples, and their answers decide the kind of task."""

import dataclasses
import itertools
import re
import shlex
import statistics
from collections.abc import Mapping, Sequence

from drllm_jax.errors import InputError
from drllm_jax.tasks import arc, cells, choices, columns, labels, maths, passages, splits, tables
from drllm_jax.tasks.columns import Roles
from drllm_jax.tasks.delimited import column_key
from drllm_jax.tasks.graders import Exact, Imported, Letter, Maths
from drllm_jax.tasks.tables import Row, Table
from drllm_jax.tasks.task import LETTERS, Example, Style, Task

NAME = "custom"
GRADERS = ("auto", "exact", "maths", "letter", "likelihood", "perplexity")
_PLAIN = "Question: {question}\nAnswer:"
_SHORT_REPLY, _LONGEST_REPLY = 32, 512  # tokens
_FEW_LABELS = 60  # characters, for all of them together


def load(
    files: Mapping[str, str],
    given: Mapping[str, str],
    *,
    answer_kind: str,
    encoding: str,
    label_names: str,
    grader: str,
    chat: bool,
) -> Task:
    """`files` gives the location of each split that the user has, and `given` is `data.columns`."""
    read = {split: tables.read(place, split, columns.expected(given), encoding) for split, place in files.items()}
    roles = columns.find(read["train"], given, is_text=grader == "perplexity")
    if roles.choices and given["choices"] == "choices" and not _are_choices(read["train"], roles):
        roles = dataclasses.replace(roles, choices=())
    for table, names in itertools.product(read.values(), roles.used.values()):
        for name in names:
            table.require(name)
    rows = [row for table in read.values() for row in table.rows]
    examples = [example for split, table in read.items() for example in _examples(split, table, roles)]
    if label_names and (roles.passage or roles.choices):
        raise InputError("data.labels names the classes of a classification file, and this is none")
    if roles.passage:
        style = _text_style(grader)
    elif roles.choices:
        examples = _with_choices(examples, rows, roles, answer_kind)
        style = _choice_style(grader, max(len(example.choices) for example in examples), chat)
    else:
        frame = _frame(roles, rows[0], chat)
        if grader == "auto":
            _refuse_unseen_options(examples, read["train"], roles)
            grader = "likelihood" if label_names else _grader(examples, roles)
        if grader == "likelihood" or label_names:
            known = read["train"].classes.get(column_key(roles.answer), ())
            examples, found = _with_labels(examples, _single(examples, rows, roles), label_names, known)
        if grader == "likelihood":
            style = _label_style(found, frame, chat)
        else:
            examples = [_with_result(example, grader) for example in examples]
            style = _reply_style(grader, examples, frame, chat)
    style, examples = _with_shared_system(style, examples)
    parts = {split: [example for example in examples if example.id.startswith(split)] for split in read}
    cut = splits.complete(splits.identified([parts])[0], splits.identity)
    return Task(NAME, style, cut, notes=_notes(read, roles, style))


def _with_shared_system(style: Style, examples: list[Example]) -> tuple[Style, list[Example]]:
    """A system message that every row repeats belongs to the template, so that new texts get it too."""
    openings = {example.history[:1] for example in examples}
    if len(openings) > 1 or not (opening := openings.pop()) or opening[0][0] != "system":
        return style, examples
    rest = [dataclasses.replace(example, history=example.history[1:]) for example in examples]
    return dataclasses.replace(style, system=opening[0][1]), rest


def _examples(split: str, table: Table, roles: Roles) -> list[Example]:
    if not roles.passage:
        return [_example(f"{split}-{row.number}", row, roles) for row in table.rows]
    return [
        Example(f"{split}-{row.number}.{index}", "", passage)
        for row in table.rows
        for index, passage in enumerate(passages.cut(row.text(roles.passage)), 1)
    ]


def _example(name: str, row: Row, roles: Roles) -> Example:
    """Every form of row is read as a conversation whose last reply is the answer."""
    turns = [("system", row.text(roles.system))] if roles.system else []
    if roles.conversation or cells.is_conversation(row.get(roles.question[0])):
        turns += cells.turns(row, roles.conversation or roles.question[0])
    elif text := "\n".join(filter(None, map(row.text, roles.question))):
        turns.append(("user", text))
    else:
        raise InputError(f"{row.where}: {roles.question[-1]!r} is empty")
    others: Sequence[str] = ()
    if cells.is_conversation(row.get(roles.answer)):
        turns += cells.turns(row, roles.answer)
    elif roles.answer:
        is_plural = column_key(roles.answer).endswith("s")
        answer, *others = cells.answers(row, roles.answer, may_be_written_list=is_plural) or [""]
        if not answer:
            raise InputError(f"{row.where}: {roles.answer!r} is empty")
        turns.append(("assistant", answer))
    while turns and turns[-1][0] != "assistant":  # a question that was never answered
        turns.pop()
    if [role for role, _ in turns[-2:]] != ["user", "assistant"]:
        raise InputError(f"{row.where}: a conversation needs a message from the user, and then the assistant's reply")
    *history, (_, question), (_, answer) = (turn for turn in turns if turn[1])
    if roles.accepted:
        others = [*others, *cells.answers(row, roles.accepted, may_be_written_list=True)]
    solution = row.text(roles.solution) if roles.solution and isinstance(row.get(roles.solution), str) else ""
    accepted = tuple(text for text in dict.fromkeys(others) if text != answer)
    return Example(name, question, answer, history=tuple(history), accepted=accepted, solution=solution)


def _are_choices(table: Table, roles: Roles) -> bool:
    """Columns that merely have the names of choices, as the operands `a` and `b` do, fit few of the answers."""
    if len(roles.choices) == 1:
        return any(row.get(roles.choices[0]) for row in table.rows)
    fitting = 0
    for row in (sample := table.rows[:200]):
        options = dict(zip(LETTERS, map(row.text, roles.choices), strict=False))
        answer, *_ = cells.answers(row, roles.answer, may_be_written_list=False) or [""]
        fitting += any(index is not None for index in choices.readings(answer, options).values())
    return fitting > len(sample) / 2


def _refuse_unseen_options(examples: Sequence[Example], table: Table, roles: Roles) -> None:
    """Answers that are letters, of options which neither the question nor a known column holds."""
    others = roles.unused(table)
    are_letters = not roles.names_labels and all(re.fullmatch("[A-J]", example.answer) for example in examples)
    are_shown = any(re.search(r"(?is)\ba[.):].*\bb[.):]", example.question[-2000:]) for example in examples[:20])
    if others and are_letters and not are_shown:
        raise InputError(
            f"{table.location}: the answers are letters, so name the options' columns with "
            f"--config.data.columns.choices={shlex.quote(','.join(others))}, or add --config.prompt.grader=exact"
        )


def _single(examples: Sequence[Example], rows: Sequence[Row], roles: Roles) -> list[str]:
    """The answers, where only one option can be right."""
    for example, row in zip(examples, rows, strict=True):
        cell = row.get(roles.answer)
        if example.accepted and (isinstance(cell, list) or str(cell).startswith("[")):
            raise InputError(f"{row.where}: one option must be right, not several: {str(cell)[:60]}")
    return [example.answer for example in examples]


def _with_choices(examples: Sequence[Example], rows: Sequence[Row], roles: Roles, kind: str) -> list[Example]:
    offered = [choices.offered(row, roles.choices) for row in rows]
    settled = choices.settled(rows, _single(examples, rows, roles), offered, kind)
    return [
        dataclasses.replace(example, answer=answer, choices=options, accepted=(), solution="")
        for example, (answer, options) in zip(examples, settled, strict=True)
    ]


def _with_labels(
    examples: Sequence[Example], answers: Sequence[str], listed: str, known: Sequence[str]
) -> tuple[list[Example], tuple[str, ...]]:
    answers, found = labels.named(answers, listed, known)
    if len(found) < 2:
        raise InputError(f"every row has the label {found[0]!r}, so there is nothing to tell apart")
    examples = [
        dataclasses.replace(example, answer=answer, accepted=(), solution="")
        for example, answer in zip(examples, answers, strict=True)
    ]
    trained = {example.answer for example in examples if example.id.startswith("train")}
    for split in ("validation", "test"):
        if (held := {e.answer for e in examples if e.id.startswith(split)}) and held.isdisjoint(trained):
            raise InputError(
                f"the {split} file has labels such as {min(held)!r}, and the training file none of them; "
                "match them up with --config.data.labels=CODE=NAME,..."
            )
    return examples, found


def _is_worked(answer: str) -> bool:
    return "\\boxed" in answer or bool(re.search(r"\d", maths.marked(answer) or ""))


def _grader(examples: Sequence[Example], roles: Roles) -> str:
    """The grader that suits the answers."""
    answers = [example.answer for example in examples]
    worked = sum(_is_worked(e.answer) or bool(e.solution and re.search(r"[\d\\]", e.answer)) for e in examples)
    if worked > len(examples) / 2 and not roles.names_labels:
        return "maths"
    size = statistics.median(len(answer.encode()) for answer in answers)
    if column_key(roles.answer) == "answer":  # an answer is written out, unless no short reply could hold it
        return "perplexity" if size > 5 * _SHORT_REPLY else "exact"
    is_listed = column_key(roles.answer).endswith("answers")
    if not is_listed and labels.are_classes(answers, named_so=roles.names_labels):
        return "likelihood"
    # No model repeats a sentence to the letter, so exact match would score 0 for every route.
    sentences = sum(len(words := a.split()) > 5 or (len(words) > 2 and a[-1] in ".!?") for a in answers)
    is_prose = size > 2 * _SHORT_REPLY or (sentences > len(answers) / 2 and not is_listed)
    return "perplexity" if is_prose else "exact"


def _with_result(example: Example, grader: str) -> Example:
    """Parts a worked solution from its result. Prose, and what the user's own grader gets, stay as written."""
    if grader == "exact" and (marked := maths.marked(example.answer)):
        return dataclasses.replace(example, answer=marked, solution="")
    if grader != "maths":
        return dataclasses.replace(example, solution="") if example.solution else example
    result = maths.final_answer(example.answer)
    work = example.solution or (example.answer if _is_worked(example.answer) else "")
    # GSM8K's notes for a calculator, and its mark, are not how the model is asked to write.
    work = re.sub(r"<<[^<>\n]*>>|####[^\n]*\Z", "", work).strip()
    if work.strip("$") in ("", result, f"\\boxed{{{result}}}"):
        work = ""
    elif "\\boxed" not in work:
        work += f"\nThe answer is \\boxed{{{result}}}."
    return dataclasses.replace(example, answer=result, solution=work)


def _frame(roles: Roles, row: Row, chat: bool) -> str:
    """The template of a file whose prompts are complete as they are. Empty for any other."""
    if roles.conversation or cells.is_conversation(row.get(roles.question[0])):
        return "{question}" if chat else "User: {question}\nAssistant:"
    return "{question}" if column_key(roles.answer) == "completion" else ""


def _text_style(grader: str) -> Style:
    if grader not in ("auto", "perplexity"):
        raise InputError(f"prompt.grader={grader} needs answers, and the file holds plain text")
    return Style("{question}", None, perplexity=True)


def _choice_style(grader: str, most: int, chat: bool) -> Style:
    if grader in ("auto", "likelihood"):
        return dataclasses.replace(arc.RANKED, ends_choices=True)
    if grader == "letter":
        if most > len(LETTERS):
            raise InputError(f"prompt.grader=letter serves up to {len(LETTERS)} choices, and a row has {most}")
        return dataclasses.replace(arc.lettered(chat), grader=Letter())
    if grader in GRADERS:
        raise InputError(f"prompt.grader={grader} does not suit rows with choices")
    question = "{question}\n{choices}"
    template = f"{question}\nReply with the answer alone." if chat else _PLAIN.replace("{question}", question)
    return Style(template, Imported(grader), chat, stop=("\n",), max_new_tokens=_SHORT_REPLY)


def _label_style(found: tuple[str, ...], frame: str, chat: bool) -> Style:
    # A small model copies the first label of a list that stands just before its answer.
    listed = ", ".join(found)
    template = f"Labels: {listed}\n\n" * (len(listed) <= _FEW_LABELS) + "Text: {question}\nLabel:"
    return Style(frame or template, None, chat and bool(frame), labels=found)


def _reply_style(grader: str, examples: Sequence[Example], frame: str, chat: bool) -> Style:
    def template(instruction: str) -> str:
        return frame or ("{question}" + instruction if chat else _PLAIN)

    if grader == "letter":
        raise InputError("prompt.grader=letter does not suit rows without choices")
    if grader == "perplexity":
        return Style(template(""), None, chat, perplexity=True)
    if grader == "maths":
        asking = template("\nThink step by step, then give the final result as \\boxed{...}.")
        stop = () if chat else ("\nUser:",) if asking.startswith("User:") else ("\nQuestion:",)
        return Style(asking, Maths(final=True), chat, stop=stop, max_new_tokens=256, reasons=True)
    style = Style(template("\nReply with the answer alone."), Exact(), chat, stop=("\n",), max_new_tokens=_SHORT_REPLY)
    if grader != "exact":
        return dataclasses.replace(style, grader=Imported(grader))
    longest = max(len(example.answer.encode()) for example in examples) + 1  # a token holds at least a byte
    style = dataclasses.replace(style, max_new_tokens=min(max(longest, _SHORT_REPLY), _LONGEST_REPLY))
    if any("\n" in example.answer for example in examples):  # a newline would end those replies early
        return dataclasses.replace(style, stop=() if chat else ("\n\n",))
    return style


def _notes(read: Mapping[str, Table], roles: Roles, style: Style) -> tuple[str, ...]:
    used = "; ".join(f"{role} = {' + '.join(map(repr, names))}" for role, names in roles.used.items())
    unused = ", ".join(map(repr, roles.unused(read["train"])))
    notes = [
        "Files: " + ", ".join(f"{table.location} ({split})" for split, table in read.items()),
        f"Columns: {used}" + (f"; not used: {unused}" if unused else ""),
    ]
    if style.labels and labels.are_numbers(style.labels):
        notes.append("Labels: are numbers; names give the model a head start, as in --config.data.labels=bad,good")
    return tuple(notes)
