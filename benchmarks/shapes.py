"""Models at real shapes that need no download: a config, a tokeniser learned on the spot, and random weights."""

import pathlib
from typing import Any

import tokenizers
import torch
import transformers

from benchmarks import inputs
from benchmarks.stock import DEVICE

_FIELDS = (
    *("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"),
    *("vocab_size", "tie_word_embeddings"),
)
SHAPES = {
    "llama-3.2-3b": ("llama", 28, 3072, 8192, 24, 8, 128256, True),
    "llama-3.1-8b": ("llama", 32, 4096, 14336, 32, 8, 128256, False),
    "qwen2.5-7b": ("qwen2", 28, 3584, 18944, 28, 4, 152064, False),
    "toy": ("llama", 4, 64, 128, 4, 2, 2048, True),
}
_TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}<end>{% endfor %}"
_TEMPLATE += "{% if add_generation_prompt %}assistant:{% endif %}"


def save_without_weights(shape: str, folder: pathlib.Path, **changes: Any) -> Any:
    family, *sizes = SHAPES[shape]
    settings = dict(zip(_FIELDS, sizes, strict=True)) | changes
    config = transformers.AutoConfig.for_model(
        str(family), **settings, max_position_embeddings=131072, bos_token_id=None, eos_token_id=0, dtype="bfloat16"
    )
    config.save_pretrained(folder)
    core = tokenizers.ByteLevelBPETokenizer()
    core.train_from_iterator(inputs.corpus(), vocab_size=2047, special_tokens=["<end>"], show_progress=False)
    # Random weights may pick any id.
    core.add_tokens([f"<{index}>" for index in range(core.get_vocab_size(), config.vocab_size)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", chat_template=_TEMPLATE)
    tokenizer.save_pretrained(folder)
    return config


def save_random(shape: str, folder: pathlib.Path, **changes: Any) -> str:
    config = save_without_weights(shape, folder, **changes)
    torch.manual_seed(0)
    with torch.device(DEVICE):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    torch.cuda.empty_cache()
    return str(folder)
