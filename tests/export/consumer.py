"""Uses exports as a PyTorch user would, without drllm_jax or JAX, and prints what they give.

python consumer.py PROMPTS_JSON FOLDER...
"""

import json
import sys

sys.modules["jax"] = sys.modules["drllm_jax"] = None

import torch  # noqa: E402
from transformers import AutoModelForCausalLM, AutoTokenizer  # noqa: E402

NEW = 6
prompts = json.loads(sys.argv[1])


def pad(rows, left=True):
    width = max(map(len, rows))

    def filled(row, value):
        return [value] * (width - len(row)) + row if left else row + [value] * (width - len(row))

    ids, mask = [filled(row, 1) for row in rows], [filled([1] * len(row), 0) for row in rows]
    return {"input_ids": torch.tensor(ids), "attention_mask": torch.tensor(mask)}


def new_tokens(model, rows, **options):
    batch = pad(rows)
    return model.generate(**batch, max_new_tokens=NEW, **options)[:, batch["input_ids"].shape[1] :].tolist()


def by_hand(model, prompt):
    output, tokens = model(torch.tensor([prompt]), use_cache=True), []
    for _ in range(NEW):
        tokens.append(int(output.logits[0, -1].argmax()))
        name = "cache" if "cache" in output else "past_key_values"
        output = model(torch.tensor([tokens[-1:]]), use_cache=True, **{name: output[name]})
    return tokens


found = []
with torch.no_grad():
    for folder in sys.argv[2:]:
        try:
            AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=False)
            refused = False
        except ValueError:
            refused = True
        model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, dtype=torch.float32)
        low = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, dtype=torch.bfloat16)
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
        lengths = [len(prompt) for prompt in prompts]
        logits = model(**pad([[*prompt, 7, 8, 9] for prompt in prompts], left=False), prompt_lengths=lengths).logits
        layers = model.config.num_hidden_layers
        found.append(
            {
                "refused": refused,
                "routes": model.route(**pad(prompts)),
                "tokens": new_tokens(model, prompts),
                "uncached": new_tokens(model, prompts, use_cache=False),
                "by_hand": by_hand(model, prompts[0]),
                "beams": new_tokens(model, prompts[:3], num_beams=3),
                "given": new_tokens(model, prompts[:1], routes=[[0, 2] + [1] * (layers - 2)]),
                "logits": [row[length + 1, :320].tolist() for row, length in zip(logits, lengths, strict=True)],
                "router_types": sorted({str(weight.dtype) for weight in low.model.routers.parameters()}),
                "chat": tokenizer.apply_chat_template(
                    [{"role": "user", "content": "hi"}], tokenize=False, add_generation_prompt=True
                ),
            }
        )
print(json.dumps(found))
