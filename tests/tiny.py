"""Small random models, and the physically unrolled transformers model that is the reference for a route."""

import copy
import json
import os
import pathlib
import random
import subprocess
import sys

import numpy as np
import tokenizers
import torch
import transformers

from drllm_jax import routes
from drllm_jax.routing.domain import Domain
from drllm_jax.routing.gates import Gates
from drllm_jax.routing.policy import Policy
from drllm_jax.routing.pooling import ENDING
from drllm_jax.routing.routers import Affine, Routers

ROOT = pathlib.Path(__file__).parents[1]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS, VOCAB, WIDTH, WINDOW = 4, 320, 64, 6
# By `model_type`: the settings that bring out what is special about each.
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "rope_theta": 500000.0},
    "qwen2": {
        "tie_word_embeddings": True,
        "use_sliding_window": True,
        "sliding_window": WINDOW,
        "max_window_layers": 2,
    },
    "qwen3": {"head_dim": 32},
    "mistral": {"sliding_window": WINDOW},
    "smollm3": {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": WINDOW},
    "gemma3_text": {
        "head_dim": 32,
        "query_pre_attn_scalar": 24,
        "sliding_window": WINDOW,
        "sliding_window_pattern": 2,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "tie_word_embeddings": False,  # a tied random Gemma only ever repeats its last token
    },
    "qwen3_moe": {
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "norm_topk_prob": True,
        "mlp_only_layers": [1],
    },
    "qwen3_5_text": {
        "head_dim": 32,
        "full_attention_interval": 2,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 12,
    },
}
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


def settings(family="llama", **overrides):
    shared = {
        "vocab_size": VOCAB,
        "hidden_size": WIDTH,
        "intermediate_size": 96,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 4096,
        "initializer_range": 0.15,
        "bos_token_id": 0,
        "eos_token_id": 1,
        "pad_token_id": None,
    }
    return copy.deepcopy(shared | FAMILIES[family] | overrides)


@torch.no_grad()
def randomised(model):
    """Fresh models have zero biases and unit norms, which would hide a dropped tensor."""
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.uniform_(-4, -1)  # a fresh recurrent state forgets within one token
        elif parameter.ndim == 1:
            parameter += 0.2 * torch.randn_like(parameter)
    return model


def save_model(folder, family="llama", *, seed=0, shard="1GB", **overrides):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **settings(family, **overrides))
    randomised(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(folder, max_shard_size=shard)
    save_tokenizer(folder)
    return str(folder)


def edit_config(folder, **changes):
    """A value of `...` removes the field."""
    path = pathlib.Path(folder, "config.json")
    config = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in config.items() if value is not ...}))


def stock(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


def unrolled(model, route, gates=None):
    """A stock model of sum(route) layers that shares `model`'s weights.

    `gates`, [layers, 2, width], multiply what each attention and each MLP adds. They may be a tensor with a gradient.
    """
    config, origins = copy.deepcopy(model.config), [layer for layer, count in enumerate(route) for _ in range(count)]
    config.num_hidden_layers = len(origins)
    for name in ("layer_types", "no_rope_layers"):
        if listed := getattr(config, name, None):
            setattr(config, name, [listed[old] for old in origins])
    if config.model_type == "qwen3_moe":
        config.decoder_sparse_step = 1
        mixtures = [hasattr(model.model.layers[old].mlp, "experts") for old in origins]
        config.mlp_only_layers = [new for new, is_mixture in enumerate(mixtures) if not is_mixture]
    with torch.device("meta"):
        result = type(model)(config)
    weights = {name: value for name, value in model.state_dict().items() if ".layers." not in name}
    for new, old in enumerate(origins):
        weights |= model.model.layers[old].state_dict(prefix=f"model.layers.{new}.")
    result.load_state_dict(weights, assign=True)
    # These two hold buffers that no state dictionary lists.
    result.model.rotary_emb, result.model.embed_tokens = model.model.rotary_emb, model.model.embed_tokens
    result.generation_config = model.generation_config
    if gates is not None:
        gates = gates if torch.is_tensor(gates) else torch.tensor(np.array(gates))
        for layer, old in zip(result.model.layers, origins, strict=True):
            for outlet, gate in zip(_outlets(layer), gates[old], strict=True):
                outlet.register_forward_hook(lambda _, __, output, gate=gate: output * gate)
    return result.eval()


def _outlets(layer):
    if hasattr(layer, "post_feedforward_layernorm"):
        return layer.post_attention_layernorm, layer.post_feedforward_layernorm
    return layer.self_attn.o_proj if hasattr(layer, "self_attn") else layer.linear_attn.out_proj, layer.mlp


def greedy(model, prompt, count):
    ids = torch.tensor([prompt])
    output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False)
    return output[0, len(prompt) :].tolist()


@torch.no_grad()
def _predicting(model, prompt, continuation):
    return model(torch.tensor([[*prompt, *continuation]]), use_cache=False).logits[0, len(prompt) - 1 : -1]


def logprob(model, prompt, continuation):
    logprobs = _predicting(model, prompt, continuation).log_softmax(-1)
    return logprobs[range(len(continuation)), list(continuation)].sum().item()


def likeliest_tokens(model, prompt, reply):
    """It equals `reply` exactly if that is the greedy one, and takes one pass without a cache."""
    return _predicting(model, prompt, reply).argmax(-1).tolist()


def random_routes(count, layers=LAYERS, seed=0):
    """Legal routes of one to three moves. The first skips layer 0, and the second repeats it."""
    rng, found = random.Random(seed), []
    for index in range(count):
        route = routes.edited(routes.dense(layers), [0] if index < 2 else [], 2 * index)
        for _ in range(rng.randint(1, 2)):
            route = rng.choice(routes.moves(route) or [route])
        found.append(route)
    return found


def random_scales(seed=0, layers=LAYERS, width=WIDTH):
    return np.random.default_rng(seed).normal(1, 0.3, (layers, 2, width)).astype(np.float32)


def random_gates(routes=((1, 0, 2, 1),), *, seed=0, limit=np.inf, width=WIDTH):
    """A policy with one profile for each route. Prompts get the nearest, or fall back if it lies beyond `limit`."""
    count, rng = len(routes), np.random.default_rng(seed)
    means = rng.normal(size=(count, width))
    means *= 0.1 / np.linalg.norm(means, axis=1, keepdims=True)
    domain = Domain.stack([Domain(mean, np.full(width, 0.1), [limit]) for mean in means])
    scales = np.stack([random_scales([seed, index], len(routes[0]), width) for index in range(count)])
    return Policy(gates=Gates(scales, np.array(routes, np.float32), np.full((count, ENDING), -1, np.float32), domain))


def random_depths(routes):
    """One template, whose prompts each prefer one of the routes."""
    one, several = random_gates(routes[:1]).gates, random_gates(routes).gates
    preference = np.random.default_rng(0).normal(size=(1, len(routes), WIDTH + 1)).astype(np.float32)
    preference[..., -1] *= 0.01
    return Policy(gates=Gates(several.scales, several.routes, one.endings, one.domain, preference))


def random_routers(seed=0, **settings):
    """A policy of the paper's routers, whose routes differ from prompt to prompt."""
    rng = np.random.default_rng(seed)
    mlp = tuple(
        Affine(*(rng.normal(0, 0.3, (LAYERS, *shape)).astype(np.float32) for shape in ((out, into), (out,))))
        for out, into in ((16, WIDTH), (3, 16))
    )
    bias = np.tile(np.float32([0, 1, 0]), (LAYERS, 1))
    return Policy(Routers(mlp, bias, **{"max_edits": LAYERS} | settings))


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
