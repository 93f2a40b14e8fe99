"""The one way from a question to token ids, and from token ids to a reply."""

import dataclasses
import datetime
import functools
import numbers
import pathlib
import re
from collections.abc import Mapping, Sequence
from typing import Any

from drllm_jax.errors import InputError, first_line
from drllm_jax.tasks.graders import Reply
from drllm_jax.tasks.task import LETTERS, Example, Style

Tokens = tuple[int, ...]
Prompt = str | Sequence[int] | Sequence[Mapping[str, str]]

# Llama 3's template prints the date, which would give the same question other tokens on another day.
_DATE = datetime.date(2024, 7, 26)
CHAT_SETTINGS = {"date_string": _DATE.strftime("%d %b %Y"), "enable_thinking": False}


class Tokenizer:
    def __init__(self, folder: pathlib.Path, stop_tokens: frozenset[int]):
        from transformers import AutoTokenizer, PretrainedConfig

        try:
            # The blank config keeps transformers from looking for an export's PyTorch code.
            self.hf = AutoTokenizer.from_pretrained(folder, config=PretrainedConfig(), trust_remote_code=False)
        except Exception as error:
            raise InputError(f"cannot load the tokeniser in {folder}: {first_line(error)}") from None
        self.stop_tokens = stop_tokens or frozenset({self.hf.eos_token_id} - {None})

    @property
    def has_chat_template(self) -> bool:
        return bool(self.hf.chat_template)

    def chat(self, messages: Sequence[Mapping[str, str]], *, continued: bool = False) -> str:
        """The text that asks for the next assistant message, or with `continued` for the rest of the last."""
        try:
            return self.hf.apply_chat_template(
                list(messages),
                tokenize=False,
                add_generation_prompt=not continued,
                continue_final_message=continued,
                strftime_now=_DATE.strftime,
                **CHAT_SETTINGS,
            )
        except Exception as error:
            raise InputError(f"cannot apply the model's chat template: {first_line(error)}") from None

    def encode(self, prompt: Prompt) -> Tokens:
        """Ids stay as given. Text opens with one BOS token if the tokeniser adds it, and never with two."""
        if isinstance(prompt, str):
            ids = self._ids(prompt)
            return ids if ids[: len(self._opening)] == self._opening else self._opening + ids
        items: list[Any] = prompt.tolist() if hasattr(prompt, "tolist") else list(prompt)
        if items and all(isinstance(item, Mapping) for item in items):
            return self.encode(self.chat(items))
        if not all(isinstance(item, numbers.Integral) for item in items):
            raise InputError(f"a prompt is text, token ids or chat messages, not {str(prompt)[:80]}")
        return tuple(map(int, items))

    def encode_after(self, context: str, text: str) -> Tokens:
        """`text` as it is tokenised after `context`, whose own tokens never change.

        Where a token would span the join, `text` starts afresh. The newline then keeps SentencePiece from
        putting a space in front.
        """
        for before in (context[-200:], "\n"):
            head, whole = self._ids(before), self._ids(before + text)
            if before and whole[: len(head)] == head:
                return whole[len(head) :]
        return self._ids(text)

    def decode(self, tokens: Sequence[int], *, special: bool = False) -> str:
        # SentencePiece drops the space before the first token, so another token goes first.
        anchor, length = self._anchor
        return self.hf.backend_tokenizer.decode([*anchor, *tokens], skip_special_tokens=not special)[length:]

    def reply(self, tokens: Sequence[int], stop: Sequence[str]) -> Reply:
        ended = bool(tokens) and tokens[-1] in self.stop_tokens
        text = self.decode(tokens[:-1] if ended else tokens)
        if cuts := [text.index(string) for string in stop if string in text]:
            return Reply(text[: min(cuts)], "stop")
        return Reply(text, "eos" if ended else "length")

    def has_ended(self, tokens: Sequence[int], stop: Sequence[str]) -> bool:
        """Whether the newest token ends the reply. It reads only the tail, as it runs after every token."""
        tail = max((len(string.encode()) for string in stop), default=0) + 1
        return self.reply(tokens[-tail:], stop).ended_by != "length"

    def _ids(self, text: str) -> Tokens:
        return tuple(self.hf.encode(text, add_special_tokens=False, verbose=False))

    @functools.cached_property
    def _opening(self) -> Tokens:
        bos = self.hf.bos_token_id
        return (bos,) if self.hf.encode("a")[:1] == [bos] else ()

    @functools.cached_property
    def _anchor(self) -> tuple[Tokens, int]:
        anchor = self._ids("a")
        return anchor, len(self.hf.backend_tokenizer.decode(list(anchor)))


@dataclasses.dataclass(frozen=True, eq=False)
class Question:
    """An example as the model sees it."""

    task: str
    example: Example
    style: Style
    text: str
    prompt: Tokens
    continuations: tuple[Tokens, ...]  # the choices if they are ranked, else the gold reply

    @property
    def id(self) -> str:
        return self.example.id

    @property
    def length(self) -> int:
        return len(self.prompt) + max(self.style.max_new_tokens, *map(len, self.continuations))


def render(example: Example, style: Style, tokenizer: Tokenizer) -> str:
    options = zip(LETTERS, example.choices, strict=False)
    fields = {"question": example.question, "choices": "\n".join(f"{key}. {text}" for key, text in options)}
    # One substitution pass, so that braces in a question, or elsewhere in the template, stay text.
    text = re.sub(r"\{(question|choices)\}", lambda found: fields[found[1]], style.template)
    if not style.chat:
        return f"{style.system}\n\n{text}" if style.system else text
    system = [{"role": "system", "content": style.system}] if style.system else []
    return tokenizer.chat([*system, {"role": "user", "content": text}])


def ask(task: str, example: Example, style: Style, tokenizer: Tokenizer) -> Question:
    text = render(example, style, tokenizer)
    answers = example.choices if style.grader is None else [example.answer]
    replies = [style.reply.replace("{answer}", answer) for answer in answers]
    # A chat reply, or one after a prompt that ends in white space, starts without a space.
    replies = [reply.removeprefix(" ") if style.chat or text[-1:].isspace() else reply for reply in replies]
    continuations = tuple(tokenizer.encode_after(text, reply) for reply in replies)
    return Question(task, example, style, text, tokenizer.encode(text), continuations)
