"""Tiny models with the two usual kinds of vocabulary, and generated text for them."""

import io
import json
import random

import safetensors.numpy
import sentencepiece
import tokenizers
import transformers

from tests import tiny

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is defined and not enable_thinking %}<think></think>{% endif %}{% endif %}"
)
LLAMA2 = (
    "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no system role') }}"
    "{% elif m.role == 'user' %}{{ bos_token + '[INST] ' + m.content + ' [/INST]' }}"
    "{% else %}{{ ' ' + m.content.strip() + ' ' + eos_token }}{% endif %}{% endfor %}"
)
PIECES = (*tiny.WORDS, "Lima", "Answer:", "Ans", "wer", " ", " ", "  ", "\n", "\n\n", ".", "12", "é", "漢", "🙂")
_CORPUS = ["Answer: red cat Lima", "sun moon Lima 12."] * 20


def _save_model(folder, bos, eos):
    """Its replies favour whole words over single bytes, and often hold the special tokens that do not end them."""
    tiny.save_model(folder, bos_token_id=bos, eos_token_id=eos)
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    tensors["lm_head.weight"][[token for token in range(3) if token != eos]] *= [[2], [-2]]
    tensors["lm_head.weight"][259:] *= 1.5
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def byte_level(folder):
    """Like Qwen's chat models, except that the tokeniser adds a BOS token, which its template lacks."""
    _save_model(folder, bos=0, eos=1)
    core = tokenizers.ByteLevelBPETokenizer()
    specials = ["<|endoftext|>", "<|im_end|>", "<|im_start|>"]
    core.train_from_iterator([*_CORPUS, *PIECES * 2], tiny.VOCAB, special_tokens=specials, show_progress=False)
    core.post_processor = tokenizers.processors.TemplateProcessing(f"{specials[0]} $A", None, [(specials[0], 0)])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token=specials[0], eos_token=specials[1], chat_template=CHATML
    ).save_pretrained(folder)
    return str(folder)


def sentence_piece(folder):
    """Like Llama 2, with `tokenizer.model` alone."""
    _save_model(folder, bos=1, eos=2)
    for path in (*folder.glob("tokenizer*"), *folder.glob("*.jinja")):
        path.unlink()
    written = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*_CORPUS, " ".join(tiny.WORDS)]),
        model_writer=written,
        model_type="bpe",
        vocab_size=tiny.VOCAB,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        num_threads=1,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(written.getvalue())
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "chat_template": LLAMA2}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return str(folder)


KINDS = {"byte_level": byte_level, "sentence_piece": sentence_piece}


def texts(count, longest, seed, extra=()):
    rng = random.Random(seed)
    return ["".join(rng.choices([*PIECES, *extra], k=rng.randint(1, longest))) for _ in range(count)]
