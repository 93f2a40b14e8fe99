"""The one way from text or chat messages to token ids, and from token ids to a reply."""

import datetime
import functools
import hashlib
import json
import numbers
import pathlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from drllm_jax.errors import InputError, first_line
from drllm_jax.tasks.graders import Reply

Tokens = tuple[int, ...]
Messages = Sequence[Mapping[str, str]]
Prompt = str | Sequence[int] | Messages

# Llama 3's template prints the date, which would give the same question other tokens on another day.
DATE = datetime.date(2024, 7, 26)
CHAT_SETTINGS = {"date_string": DATE.strftime("%d %b %Y"), "enable_thinking": False}
# Embedding tables are padded, but never by more than this and by more than half at once.
_PADDING = 1024


class Tokenizer:
    """A model's tokeniser. `vocab` is the number of the model's embeddings, which the tokeniser must fit."""

    def __init__(self, folder: pathlib.Path, stop_tokens: frozenset[int], vocab: int):
        from transformers import AutoTokenizer, PretrainedConfig

        try:
            # The blank config keeps transformers from looking for an export's PyTorch code.
            self.hf = AutoTokenizer.from_pretrained(folder, config=PretrainedConfig(), trust_remote_code=False)
        except Exception as error:
            raise InputError(f"cannot load the tokeniser in {folder}: {first_line(error)}") from None
        self.stop_tokens = stop_tokens or frozenset({self.hf.eos_token_id} - {None})
        if misfit := self._misfit(vocab):
            raise InputError(f"the tokeniser in {folder} does not fit the model: {misfit}")

    def _misfit(self, vocab: int) -> str:
        ordinary = set(self.hf.get_vocab().values()) - set(self.hf.added_tokens_decoder)
        if not ordinary:
            return "it has no vocabulary, so tokenizer.json or tokenizer.model is probably missing"
        # Added tokens may lie past the embeddings, as Gemma 3's image token does.
        if max(ordinary) >= vocab or len(self.hf) < min(vocab // 2, vocab - _PADDING):
            return f"it has {len(self.hf)} tokens, and the model {vocab}"
        return ""

    @functools.cached_property
    def identity(self) -> str:
        """A digest of all that decides a prompt's tokens and a reply's end."""
        rules = json.loads(self.hf.backend_tokenizer.to_str())
        rules = {name: rule for name, rule in rules.items() if name not in ("version", "padding", "truncation")}
        parts = [rules, self.hf.chat_template, self.hf.bos_token_id, self.hf.eos_token_id, sorted(self.stop_tokens)]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]

    @property
    def has_chat_template(self) -> bool:
        return bool(self.hf.chat_template)

    @functools.cached_property
    def is_chat_model(self) -> bool:
        """False for a base model that merely ships a template: the token that ends a turn does not stop it."""
        if not self.has_chat_template:
            return False
        _, closing = self.chat_reply([{"role": "user", "content": "Hello"}], "Hello")
        markers = set(closing) & set(self.hf.added_tokens_decoder)
        return not markers or bool(markers & self.stop_tokens)

    def chat(self, messages: Messages, *, continued: bool = False, **settings: Any) -> str:
        """The text that asks for the next assistant message, or with `continued` for the rest of the last."""
        return self._render(messages, add_generation_prompt=not continued, continue_final_message=continued, **settings)

    def chat_reply(self, messages: Messages, text: str) -> tuple[Tokens, Tokens]:
        """`text` as the template writes the reply to `messages`, and the tokens that then close the turn."""
        prompt = self.chat(messages)
        before, after = self._around_reply(messages)
        # Llama 2 writes a space between the prompt and the reply. Templates that write earlier turns in another
        # way than the open one, such as Qwen3's, have no such lead.
        lead = before.removeprefix(prompt) if before.startswith(prompt) else ""
        closing = self.encode_after(prompt + lead + text, after)
        ends = [index + 1 for index, token in enumerate(closing) if token in self.stop_tokens]
        return self.encode_after(prompt, lead + text), closing[: min(ends, default=len(closing))]

    def _around_reply(self, messages: Messages) -> tuple[str, str]:
        mark = "REPLY0MARK"
        before, found, after = self._render([*messages, {"role": "assistant", "content": mark}]).rpartition(mark)
        return (before, after) if found else ("", "")

    def _render(self, messages: Messages, **settings: Any) -> str:
        try:
            # transformers hands `strftime_now` to the template as one more variable, which hides its own.
            return self.hf.apply_chat_template(
                list(messages), tokenize=False, strftime_now=DATE.strftime, **CHAT_SETTINGS | settings
            )
        except Exception as error:
            raise InputError(f"cannot apply the model's chat template: {first_line(error)}") from None

    def encode(self, prompt: Prompt) -> Tokens:
        """Ids stay as given, and messages get the ids of `apply_chat_template`.

        Text opens with one BOS token if the tokeniser adds it, and never with two.
        """
        if isinstance(prompt, str):
            ids = self._ids(prompt)
            return ids if ids[: len(self._opening)] == self._opening else self._opening + ids
        items: Any = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        if isinstance(items, Iterable) and not isinstance(items, Mapping | bytes):
            items = [item.tolist() if hasattr(item, "tolist") else item for item in items]
            if items and all(isinstance(item, Mapping) for item in items):
                return self._ids(self.chat(items))
            if all(isinstance(item, numbers.Integral) for item in items):
                return tuple(map(int, items))
        raise InputError(f"a prompt is text, token ids or chat messages, not {str(prompt)[:80]}")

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
