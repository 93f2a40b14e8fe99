"""An export's tokeniser and generation config, set so that other programs ask and decode as the run did."""

from typing import Any

from drllm_jax.model.source import Source
from drllm_jax.tasks.tokenizer import Tokenizer

_COPIED = (
    *("tokenizer.json", "tokenizer.model", "special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt"),
    *("LICENSE*", "NOTICE*", "USE_POLICY*"),
)


def copied(source: Source) -> list[str]:
    """The base model's files that an export takes over as they are."""
    return [path.name for pattern in _COPIED for path in source.folder.glob(pattern) if path.is_file()]


def settings(source: Source, tokenizer: Tokenizer) -> dict[str, Any]:
    """The content of `tokenizer_config.json`."""
    name = "tokenizer_config.json"
    found = source.read_json(name) if (source.folder / name).exists() else {}
    found.pop("processor_class", None)  # of a vision tower, which an export leaves out
    # The model type can overrule a declared class, and a routed export has a type of its own.
    found["tokenizer_class"] = type(tokenizer.hf).__name__
    if found["tokenizer_class"] == "TokenizersBackend":  # a name that only transformers 5 knows
        found["tokenizer_class"] = "PreTrainedTokenizerFast"
    if tokenizer.hf.pad_token is None:  # as in Llama 3, where `padding=True` would raise
        found["pad_token"] = tokenizer.hf.eos_token
    if tokenizer.has_chat_template:
        found["chat_template"] = tokenizer.pinned_template(tokenizer.hf.get_chat_template())
    return found


def generation(source: Source, tokenizer: Tokenizer, labels: list[list[int]]) -> dict[str, Any]:
    """Greedy, without the base model's repetition penalty. A model for `labels` alone stops where they end."""
    hf, stops = tokenizer.hf, sorted(tokenizer.stop_tokens)
    inner = {token for label in labels for token in label[:-1]}
    stops += sorted({label[-1] for label in labels} - inner - set(stops))
    return {
        "do_sample": False,  # or `pipeline` would sample
        "bos_token_id": source.base_config.get("bos_token_id"),
        "eos_token_id": stops or None,
        "pad_token_id": hf.eos_token_id if hf.pad_token_id is None else hf.pad_token_id,
    } | ({"max_new_tokens": max(map(len, labels))} if labels else {})
