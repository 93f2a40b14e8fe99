"""Small random models, and the physically unrolled transformers model that is the reference for a route."""

import copy
import json
import os
import pathlib
import random
import subprocess
import sys

import tokenizers
import torch
import transformers

from drllm_jax import routes

ROOT = pathlib.Path(__file__).parents[1]
FAMILIES = ("llama", "qwen2", "qwen3")
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS, VOCAB = 4, 320
# Like Llama 3's, it opens with BOS and prints the date.
CHAT_TEMPLATE = (
    "{{ bos_token }}{% if date_string is not defined %}{% set date_string = strftime_now('%d %b %Y') %}"
    "{% endif %}Date: {{ date_string }}\n{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)
WORDS = ("red", "green", "blue", "cat", "dog", "bird", "one", "two", "sun", "moon", "rain", "snow")


def save_tokenizer(folder):
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCAB,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator(["Question: " + " ".join(WORDS) + "\nAnswer: 12"] + ["Question\nAnswer"] * 9, trainer)
    core.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        chat_template=CHAT_TEMPLATE,
    )
    tokenizer.save_pretrained(folder)


def save_model(folder, family="llama", *, seed=0, shard="1GB", **overrides):
    extras = {
        "llama": {"attention_bias": True, "mlp_bias": True, "rope_theta": 500000.0},
        "qwen2": {"tie_word_embeddings": True},
        "qwen3": {"head_dim": 32},
    }[family]
    settings = {
        "vocab_size": VOCAB,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 4096,
        "initializer_range": 0.15,
        "bos_token_id": 0,
        "eos_token_id": 1,
    }
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **settings | extras | overrides)
    model = transformers.AutoModelForCausalLM.from_config(config)
    # Fresh models have zero biases and unit norms, which would hide a dropped tensor.
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder, max_shard_size=shard)
    save_tokenizer(folder)
    return str(folder)


def edit_config(folder, **changes):
    """A value of `...` removes the field."""
    path = pathlib.Path(folder, "config.json")
    config = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in config.items() if value is not ...}))


def stock(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


def unrolled(model, route):
    """A stock model of sum(route) layers that shares `model`'s weights."""
    config = copy.deepcopy(model.config)
    config.num_hidden_layers = sum(route)
    if getattr(config, "layer_types", None):
        config.layer_types = ["full_attention"] * sum(route)
    with torch.device("meta"):
        result = type(model)(config)
    weights = {name: value for name, value in model.state_dict().items() if ".layers." not in name}
    for new, old in enumerate(layer for layer, count in enumerate(route) for _ in range(count)):
        weights |= model.model.layers[old].state_dict(prefix=f"model.layers.{new}.")
    result.load_state_dict(weights, assign=True)
    result.model.rotary_emb = model.model.rotary_emb
    result.generation_config = model.generation_config
    return result.eval()


def greedy(model, prompt, count):
    ids = torch.tensor([prompt])
    output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False)
    return output[0, len(prompt) :].tolist()


@torch.no_grad()
def logprob(model, prompt, continuation):
    logits = model(torch.tensor([[*prompt, *continuation]])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1)[range(len(continuation)), continuation].sum().item()


def random_routes(count, layers=LAYERS, seed=0):
    """Legal routes of one to three moves. The first skips layer 0, and the second repeats it."""
    rng, found = random.Random(seed), []
    for index in range(count):
        route = routes.edited(routes.dense(layers), [0] if index < 2 else [], 2 * index)
        for _ in range(rng.randint(1, 2)):
            route = rng.choice(routes.moves(route) or [route])
        found.append(route)
    return found


def random_prompts(lengths, seed=0):
    rng = random.Random(seed)
    return [[rng.randrange(2, VOCAB) for _ in range(length)] for length in lengths]


def python(*arguments, devices=1, wait=True, **options):
    """A fresh interpreter, on the CPU."""
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "PYTHONPATH": str(ROOT)}
    options = {
        "env": environment,
        "text": True,
        "stdout": subprocess.PIPE,
        "stderr": subprocess.PIPE,
    } | options
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, timeout=600, **options) if wait else subprocess.Popen(command, **options)


def succeed(*arguments, **options):
    result = python(*arguments, **options)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout
