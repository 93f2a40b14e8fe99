"""The one way from an example to the token ids of its prompt and of its answers."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Iterable, Sequence

from drllm_jax.tasks import twins
from drllm_jax.tasks.task import Example, Style, letter
from drllm_jax.tasks.tokenizer import Messages, Tokenizer, Tokens

# Of a plain prompt's label. Without it, `card` would always be likelier than `card_arrival`.
LABEL_END = "\n"


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Question:
    """An example as the model sees it."""

    task: str
    example: Example
    style: Style
    text: str
    prompt: Tokens
    continuations: tuple[Tokens, ...]  # the choices or labels if they are ranked, else the gold reply
    gold: int = 0  # the right continuation
    target: Tokens = ()  # the reply to train on, with its end; empty where the data holds none

    @property
    def id(self) -> str:
        return self.example.id

    @property
    def identity(self) -> str:
        """Equal for all rows that ask the same question."""
        return self.example.identity or twins.key(self.example)

    @property
    def options(self) -> tuple[str, ...]:
        """The text of each label or choice."""
        return self.style.labels or self.example.choices

    @property
    def length(self) -> int:
        return len(self.prompt) + max(self.style.max_new_tokens, len(self.target), *map(len, self.continuations))


def messages(example: Example, style: Style) -> list[dict[str, str]]:
    """The system message, the solved examples, the earlier turns and the question."""
    systems = [style.system, *(text for role, text in example.history if role == "system")]
    turns = [("system", "\n\n".join(filter(None, systems)))] if any(systems) else []
    for asked in (*style.shots, example):
        for role, text in asked.history:
            # Only the template marks who speaks in a plain prompt, so there earlier turns go through it too.
            if role != "system":
                turns.append((role, _filled(style, text, ()) if role == "user" and not style.chat else text))
        turns.append(("user", _filled(style, asked.question, asked.choices)))
        turns.append(("assistant", asked.solution or _written(_answer(asked, style), style).removeprefix(" ")))
    return [{"role": role, "content": text} for role, text in turns[:-1]]


def plain(example: Example, style: Style) -> str:
    """The prompt without a chat template."""
    text = ""
    for message in messages(example, style):
        if message["role"] == "assistant":
            text += _after(text, (" " if style.reply.startswith(" ") else "") + message["content"].rstrip("\n"))
        else:
            text += ("\n\n" if text else "") + message["content"]
    return text


def render(example: Example, style: Style, tokenizer: Tokenizer) -> str:
    return tokenizer.chat(messages(example, style)) if style.chat else plain(example, style)


def ask(task: str, example: Example, style: Style, tokenizer: Tokenizer) -> Question:
    """The example may lack an answer, and then has no target."""
    return ask_all(task, [example], style, tokenizer)[0]


def ask_all(task: str, examples: Sequence[Example], style: Style, tokenizer: Tokenizer) -> list[Question]:
    texts = [render(example, style, tokenizer) for example in examples]
    is_passage = [style.perplexity and not text for text in texts]
    opened = [e.answer if passage else text for e, text, passage in zip(examples, texts, is_passage, strict=True)]
    encoded = tokenizer.encode_many(opened, opening=not style.chat)
    return [
        # A passage is predicted from its first token, which is BOS if the tokeniser adds one.
        Question(task, example, style, "", ids[:1], (ids[1:],), target=ids[1:])
        if passage
        else Question(task, example, style, text, ids, *_answers(example, style, text, tokenizer))
        for example, text, ids, passage in zip(examples, texts, encoded, is_passage, strict=True)
    ]


def shared_opening(sequences: Iterable[Tokens]) -> Tokens:
    """The tokens with which all of them begin."""
    columns = zip(*sequences, strict=False)
    return tuple(column[0] for column in itertools.takewhile(lambda column: len(set(column)) == 1, columns))


def _answers(example: Example, style: Style, text: str, tokenizer: Tokenizer) -> tuple[tuple[Tokens, ...], int, Tokens]:
    """A question's continuations, the index of the right one, and its target."""
    asked = messages(example, style) if style.chat else text
    if style.kind in ("labels", "choices"):
        if style.labels:
            options = _label_tokens(style, tokenizer)
            gold = style.labels.index(example.answer) if example.answer else 0
        else:
            replies = [_written(choice, style) for choice in example.choices]
            options = tuple(_reply(asked, reply, tokenizer) for reply in replies)
            if style.ends_choices and any(a == b[: len(a)] != b for a, b in itertools.pairwise(sorted(options))):
                options = tuple(_ended_reply(asked, reply, LABEL_END, tokenizer) for reply in replies)
            gold = example.gold
        return options, gold, options[gold] if example.answer else ()
    reply = _written(example.answer, style)
    taught = f" {example.solution}" if example.solution else "" if style.reasons or not example.answer else reply
    # A plain reply ends at its stop string. A letter has none, and prose ends only with the sequence.
    end = style.stop[0] if style.stop else "" if style.perplexity or "\n" in taught else "\n"
    target = _ended_reply(asked, taught, end, tokenizer) if taught else ()
    return (_reply(asked, reply, tokenizer),), 0, target


@functools.lru_cache(maxsize=8)
def _label_tokens(style: Style, tokenizer: Tokenizer) -> tuple[Tokens, ...]:
    """One object for all of a task's questions, however many labels there are."""
    example = Example("", "a", "")
    asked = messages(example, style) if style.chat else plain(example, style)
    return tuple(_ended_reply(asked, _written(label, style), LABEL_END, tokenizer) for label in style.labels)


def _reply(asked: str | Messages, reply: str, tokenizer: Tokenizer) -> Tokens:
    if isinstance(asked, str):
        return tokenizer.encode_after(asked, _after(asked, reply))
    return tokenizer.chat_reply(asked, reply.removeprefix(" "))[0]


def _ended_reply(asked: str | Messages, reply: str, end: str, tokenizer: Tokenizer) -> Tokens:
    """A chat reply ends as its template says, and a plain one with `end`, or else with a stop token."""
    if not isinstance(asked, str):
        written, closing = tokenizer.chat_reply(asked, reply.removeprefix(" "))
        return written + closing
    if end:
        return _reply(asked, reply.removesuffix(end) + end, tokenizer)
    return _reply(asked, reply, tokenizer) + tuple(sorted(tokenizer.stop_tokens)[:1])


def _filled(style: Style, question: str, choices: Sequence[str]) -> str:
    listed = "\n".join(f"{letter(index)}. {text}" for index, text in enumerate(choices))
    # One substitution pass, so that braces in a question, or elsewhere in the template, stay text.
    return re.sub(r"\{question\}|\{(choices)\}", lambda found: listed if found[1] else question, style.template)


def _answer(example: Example, style: Style) -> str:
    return example.answer_text if style.kind == "choices" else example.answer


def _written(answer: str, style: Style) -> str:
    return style.reply.replace("{answer}", answer)


def _after(text: str, reply: str) -> str:
    """A reply to a prompt that ends in white space starts without a space."""
    return reply.removeprefix(" ") if text[-1:].isspace() else reply
