"""Uses exports as a PyTorch user would, without drllm_jax or JAX, and prints what they give.

python consumer.py PROMPTS_JSON FOLDER...
"""

import json
import pathlib
import sys

sys.modules["jax"] = sys.modules["drllm_jax"] = None

import torch  # noqa: E402
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline  # noqa: E402

NEW = 8  # more than the tiny models' window
prompts = json.loads(sys.argv[1])


def pad(rows, left=True):
    width = max(map(len, rows))

    def filled(row, value):
        return [value] * (width - len(row)) + row if left else row + [value] * (width - len(row))

    ids, mask = [filled(row, 1) for row in rows], [filled([1] * len(row), 0) for row in rows]
    return {"input_ids": torch.tensor(ids), "attention_mask": torch.tensor(mask)}


def new_tokens(model, rows, **options):
    batch = pad(rows)
    tokens = model.generate(**batch, max_new_tokens=NEW, eos_token_id=None, **options)
    return tokens[:, batch["input_ids"].shape[1] :].tolist()


def by_hand(model, prompt):
    output, tokens = model(torch.tensor([prompt]), use_cache=True), []
    for _ in range(NEW):
        tokens.append(int(output.logits[0, -1].argmax()))
        name = "cache" if "cache" in output else "past_key_values"
        output = model(torch.tensor([tokens[-1:]]), use_cache=True, **{name: output[name]})
    return tokens


def use_stock(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=False, dtype=torch.float32)
    return {"tokens": new_tokens(model, prompts)}


def use_routed(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, dtype=torch.float32)
    tokens, lengths = new_tokens(model, prompts), list(map(len, prompts))
    answered = pad([prompt + reply for prompt, reply in zip(prompts, tokens, strict=True)], left=False)
    logits = model(**answered, prompt_lengths=lengths).logits
    found = {
        "routes": model.route(**pad(prompts)),
        "tokens": tokens,
        "logits": [row[length + NEW - 1].tolist() for row, length in zip(logits, lengths, strict=True)],
        "by_hand": by_hand(model, prompts[0]),
        "beams": new_tokens(model, prompts[:2], num_beams=3),
        "given": new_tokens(model, prompts[:1], routes=[[0, 2, 1, 0]])[0],
    }
    return found | (use_further(folder, model) if model.config.model_type == "drllm_llama" else {})


def use_further(folder, model):
    """What is the same code for every family."""
    try:
        AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=False)
        refused = False
    except ValueError:
        refused = True
    low = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, dtype=torch.bfloat16)
    low.generate(**pad(prompts), max_new_tokens=2)
    policy = low.model.routers or low.model.gates
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
    generator = pipeline("text-generation", model=folder, trust_remote_code=True)
    return {
        "refused": refused,
        "uncached": new_tokens(model, prompts, use_cache=False),
        "policy_types": sorted({str(weight.dtype) for weight in policy.parameters()}),
        "chat": tokenizer.apply_chat_template(
            [{"role": "user", "content": "hi"}], tokenize=False, add_generation_prompt=True
        ),
        "pipeline": [generator("red cat", max_new_tokens=NEW, **how) for how in ({}, {"do_sample": False})],
    }


with torch.no_grad():
    is_routed = {folder: pathlib.Path(folder, "modeling_drllm.py").exists() for folder in sys.argv[2:]}
    print(json.dumps({folder: (use_routed if routed else use_stock)(folder) for folder, routed in is_routed.items()}))
