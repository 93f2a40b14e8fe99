"""The one way from text or chat messages to token ids, and from token ids to a reply."""

import datetime
import functools
import hashlib
import itertools
import json
import numbers
import pathlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from drllm_jax.errors import InputError, first_line
from drllm_jax.tasks.graders import Reply

Tokens = tuple[int, ...]
Messages = Sequence[Mapping[str, str]]
Prompt = str | Sequence[int] | Messages

# Llama 3's template prints the date, which would give the same question other tokens on another day.
DATE = datetime.date(2024, 7, 26)
CHAT_SETTINGS = {"date_string": DATE.strftime("%d %b %Y"), "enable_thinking": False}
_SAMPLE = " It's  1234567 ÉTÉ, e\u0301té: ﬁne_Answer (A).\r\n\n\tx=3.5 漢字 🙂 "
_HALF_CHARACTER = "\N{REPLACEMENT CHARACTER}"


class Tokenizer:
    """A model's tokeniser. `vocab` is the number of the model's embeddings, which the tokeniser must fit."""

    def __init__(self, folder: pathlib.Path, stop_tokens: frozenset[int], vocab: int):
        try:
            self.hf = _load(folder)
        except Exception as error:
            raise InputError(f"cannot load the tokeniser in {folder}: {first_line(error)}") from None
        self.stop_tokens = stop_tokens or frozenset({self.hf.eos_token_id} - {None})
        if misfit := self._misfit(vocab):
            raise InputError(f"the tokeniser in {folder} does not fit the model: {misfit}")
        # A question's choices follow one another, and share their frame.
        self._frame = functools.lru_cache(maxsize=8)(self._frame_anew)

    def _misfit(self, vocab: int) -> str:
        ordinary = set(self.hf.get_vocab().values()) - set(self.hf.added_tokens_decoder)
        if not ordinary:
            return "it has no vocabulary, so tokenizer.json or tokenizer.model is probably missing"
        # Added tokens may lie past the embeddings, as Gemma 3's image token does, and embeddings may be padded.
        is_too_small = 2 * len(self.hf) < vocab and any(len(self.hf) <= token < vocab for token in self.stop_tokens)
        if max(ordinary) >= vocab or is_too_small:
            return f"it has {len(self.hf)} tokens, and the model {vocab}"
        return ""

    @functools.cached_property
    def identity(self) -> str:
        """A digest of all that decides a prompt's tokens and a reply's end."""
        # Rules enter by what they do to a sample, since versions of transformers write equal rules differently.
        merges = json.loads(self.hf.backend_tokenizer.to_str())["model"].get("merges")
        template = self.has_chat_template and self.pinned_template(self.hf.get_chat_template())
        ends = [self.hf.bos_token_id, self.hf.eos_token_id, sorted(self.stop_tokens)]
        parts = [self.hf.get_vocab(), merges, self.encode(_SAMPLE), template, ends]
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
        markers = [token for token in closing if str(self.hf.added_tokens_decoder.get(token, "")).strip()]
        return not markers or markers[0] in self.stop_tokens

    def chat(self, messages: Messages, *, continued: bool = False, **settings: Any) -> str:
        """The text that asks for the next assistant message, or with `continued` for the rest of the last."""
        return self._render(messages, add_generation_prompt=not continued, continue_final_message=continued, **settings)

    def chat_reply(self, messages: Messages, text: str) -> tuple[Tokens, Tokens]:
        """`text` as the template writes the reply to `messages`, and the tokens that then close the turn."""
        prompt, lead, after = self._frame(json.dumps(list(map(dict, messages))))
        written = text if text.startswith(lead) else lead + text
        closing = self.encode_after(prompt + written, after)
        ends = [index + 1 for index, token in enumerate(closing) if token in self.stop_tokens]
        return self.encode_after(prompt, written), closing[: min(ends, default=len(closing))]

    def _frame_anew(self, as_json: str) -> tuple[str, str, str]:
        """The prompt, and what the template writes between it and a reply, and after the reply."""
        messages, mark = json.loads(as_json), "REPLY0MARK"
        prompt = self.chat(messages)
        before, found, after = self._render([*messages, {"role": "assistant", "content": mark}]).rpartition(mark)
        # Llama 2's lead is a space. A template that writes finished turns unlike the open one has none.
        return prompt, before[len(prompt) :] if before.startswith(prompt) else "", after if found else ""

    def _render(self, messages: Messages, **settings: Any) -> str:
        """A setting of None is left to the template."""
        settings = {name: value for name, value in (CHAT_SETTINGS | settings).items() if value is not None}
        try:
            template = _with_fixed_date(self.hf.get_chat_template())
            return self.hf.apply_chat_template(list(messages), chat_template=template, tokenize=False, **settings)
        except Exception as error:
            raise InputError(f"cannot apply the model's chat template: {first_line(error)}") from None

    @staticmethod
    def pinned_template(template: str) -> str:
        """A template that writes our prompts wherever it is used, as our settings are its defaults."""
        defaults = {
            name: f"{{% if {name} is not defined %}}{{% set {name} = {json.dumps(value)} %}}{{% endif %}}\n"
            for name, value in CHAT_SETTINGS.items()
        }
        missing = [line for name, line in defaults.items() if name in template and line not in template]
        return "".join(missing) + _with_fixed_date(template)

    def encode(self, prompt: Prompt) -> Tokens:
        """Ids stay as given, and messages get the ids of `apply_chat_template`.

        Text opens with one BOS token if the tokeniser adds it, and never with two.
        """
        if isinstance(prompt, str):
            return self._opened(self._ids(prompt))
        items: Any = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        if isinstance(items, Iterable) and not isinstance(items, Mapping | bytes):
            items = [item.tolist() if hasattr(item, "tolist") else item for item in items]
            if items and all(isinstance(item, Mapping) for item in items):
                return self._ids(self.chat(items))
            if all(isinstance(item, numbers.Integral) for item in items):
                return tuple(map(int, items))
        raise InputError(f"a prompt is text, token ids or chat messages, not {str(prompt)[:80]}")

    def encode_many(self, texts: Sequence[str], *, opening: bool) -> list[Tokens]:
        """With `opening`, as `encode` reads each text. Without, as it reads the messages that a text renders."""
        encoded = self.hf(list(texts), add_special_tokens=False, verbose=False)["input_ids"] if texts else []
        return [self._opened(tuple(ids)) if opening else tuple(ids) for ids in encoded]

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

    def reply(self, tokens: Sequence[int], stop: Sequence[str], *, after_text: bool = False) -> Reply:
        """With `after_text`, the white space that opens a reply holds no stop string."""
        ended = bool(tokens) and tokens[-1] in self.stop_tokens
        body = tokens[:-1] if ended else tokens
        find = functools.partial(_first_stop, stop=stop, after_text=after_text)
        if stop and (text := self._before(body, find)) is not None:
            return Reply(text, "stop")
        return Reply(self.decode(body), "eos" if ended else "length")

    def has_ended(self, tokens: Sequence[int], stop: Sequence[str], *, after_text: bool = False) -> bool:
        """Whether the newest token ends the reply. It reads the tail first, as it runs after every token."""
        if tokens and tokens[-1] in self.stop_tokens:
            return True
        if not stop:
            return False
        tail = tokens[self._whole(tokens, max(len(tokens) - max(len(string.encode()) for string in stop) - 3, 0)) :]
        if _first_stop(self.decode(tail, special=True), stop) is None:
            return False
        return self.reply(tokens, stop, after_text=after_text).ended_by == "stop"

    def settled(self, tokens: Sequence[int], stop: Sequence[str], *, after_text: bool = False) -> str:
        """The part of an unfinished reply that no further token can change."""
        tokens = tokens[: self._whole(tokens, len(tokens))]
        text = self._before(tokens, functools.partial(_first_stop, stop=stop, after_text=after_text, or_its_start=True))
        return (self.decode(tokens) if text is None else text).rstrip(_HALF_CHARACTER)

    def _before(self, tokens: Sequence[int], find: Callable[[str], int | None]) -> str | None:
        """The text before what `find` finds. Special tokens can be found, but are no part of the text."""
        text = self.decode(tokens)
        found = [] if (index := find(text)) is None else [text[:index]]
        marks = [at for at, token in enumerate(tokens) if token in self._special]
        if marks and (index := find(raw := self.decode(tokens, special=True))) is not None:
            passed = [at + 1 for at in marks if len(self.decode(tokens[:at], special=True)) <= index]
            head = tokens[: max(passed, default=0)]
            found.append(self.decode(head) + raw[len(self.decode(head, special=True)) : index])
        return min(found, key=len, default=None)

    def _whole(self, tokens: Sequence[int], index: int) -> int:
        """The last place up to `index` that lies in no run of byte tokens.

        SentencePiece decodes such a run as one: if it holds half a character, all of it is lost, newlines too.
        """
        while index and (tokens[index - 1] in self._bytes or tokens[index - 1] in self._special):
            index -= 1
        return index

    def _ids(self, text: str) -> Tokens:
        return tuple(self.hf.encode(text, add_special_tokens=False, verbose=False))

    def _opened(self, ids: Tokens) -> Tokens:
        return ids if ids[: len(self._opening)] == self._opening else self._opening + ids

    @functools.cached_property
    def _opening(self) -> Tokens:
        """What the tokeniser puts before a text, whether or not its config calls that BOS."""
        bare = self._ids("a")
        return tuple(itertools.takewhile(lambda token: token not in bare, self.hf.encode("a")))

    @functools.cached_property
    def _anchor(self) -> tuple[Tokens, int]:
        anchor = self._ids("a")
        return anchor, len(self.hf.backend_tokenizer.decode(list(anchor)))

    @functools.cached_property
    def _special(self) -> frozenset[int]:
        return frozenset(index for index, token in self.hf.added_tokens_decoder.items() if token.special)

    @functools.cached_property
    def _bytes(self) -> frozenset[int]:
        return frozenset(self.hf.backend_tokenizer.token_to_id(f"<0x{byte:02X}>") for byte in range(256)) - {None}


def _load(folder: pathlib.Path) -> Any:
    """What `AutoTokenizer` gives, which for some model types overrules the class that the tokeniser's files name.

    It gets only the fields that it reads, so that it never looks for an export's PyTorch code.
    """
    from transformers import CONFIG_MAPPING, AutoTokenizer, PretrainedConfig

    path = folder / "config.json"
    given = json.loads(path.read_bytes()) if path.exists() else {}
    config = CONFIG_MAPPING[given["model_type"]]() if given.get("model_type") in CONFIG_MAPPING else PretrainedConfig()
    config.tokenizer_class = given.get("tokenizer_class")
    return AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False, mistral_format=False)


@functools.cache
def _with_fixed_date(template: str) -> str:
    """Defines `strftime_now` in the template itself, since transformers hands no function to one."""
    if "strftime_now" not in template or "macro strftime_now" in template:
        return template
    directives = [f"%{letter}" for letter in "aAbBcCdDeFgGhHIjmMpRSTuUVwWxXyYzZ"]
    values = {directive: DATE.strftime(directive) for directive in directives}
    values |= {f"%-{letter}": str(int(values[f"%{letter}"])) for letter in "dmHI"}
    filters = "".join(f" | replace('{directive}', '{value}')" for directive, value in values.items())
    # Jinja drops the newline that follows a block.
    return f"{{% macro strftime_now(format) %}}{{{{ format{filters} }}}}{{% endmacro %}}\n{template}"


def _first_stop(text: str, stop: Sequence[str], *, after_text: bool = False, or_its_start: bool = False) -> int | None:
    """Where the first stop string begins. With `or_its_start`, the text may end in the middle of it."""
    start = len(text) - len(text.lstrip()) if after_text else 0
    found = [text.find(string, start) for string in stop]
    if or_its_start:
        text = text.rstrip(_HALF_CHARACTER)
        found += [len(text) - size for one in stop for size in range(1, len(one)) if text.endswith(one[:size])]
    return min((index for index in found if index >= start), default=None)
