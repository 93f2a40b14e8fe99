"""Python that loads an export and puts its task to it, for the card and the report."""

import json
from collections.abc import Mapping
from typing import Any

from drllm_jax.export import manifest
from drllm_jax.tasks.task import Style

_TRANSFORMERS = """\
import json, torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import cached_file

folder = {folder}
model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32{trust})
tokenizer = AutoTokenizer.from_pretrained(folder{trust})
with open(cached_file(folder, "{manifest}"), "rb") as file:
    task = json.load(file)["tasks"][{task}]

def encode(text):
    return task["opening"] + tokenizer.encode(text, add_special_tokens=False)
"""
_LOGPROBS = """
@torch.no_grad()
def logprobs(prompt, reply):
    logits = model(torch.tensor([prompt + reply]){lengths}).logits
    return logits[0, len(prompt) - 1 :].log_softmax(-1)
"""
_CLASSIFY = """
def classify(text):
    prompt = encode(task["prompt"].format(question=text))
    first, best = logprobs(prompt, [])[0], (-torch.inf, "")
    for label, reply in sorted(task["labels"].items(), key=lambda item: -first[item[1][0]]):
        if first[reply[0]] > best[0]:  # a label is no likelier than its first token
            best = max(best, (logprobs(prompt, reply)[range(len(reply)), reply].sum(), label))
    return best[1]

print(classify("Your text"))
"""
_CHOOSE = """
def choose(question, choices):
    {text}
    prompt = encode(text)
    replies = [encode(text + task["reply"].format(choice=one))[len(prompt) :] for one in choices]
    scores = [logprobs(prompt, reply)[range(len(reply)), reply].sum() for reply in replies]
    return choices[scores.index(max(scores))]

print(choose("Your question", ["one choice", "another"]))
"""
_ANSWER = """
def answer({arguments}):
    {text}
    prompt = torch.tensor([encode(text)])

    def reply(tokens):
        return tokenizer.decode(tokens[0, prompt.shape[1] :], skip_special_tokens=True).lstrip()

    def has_ended(tokens, *_, **__):
        return any(stop in reply(tokens) for stop in task["stop"])

    limits = dict(max_new_tokens=task["max_new_tokens"] or 64, stopping_criteria=[has_ended])
    text = reply(model.generate(prompt, attention_mask=torch.ones_like(prompt), **limits))
    return min([text, *(text.partition(stop)[0] for stop in task["stop"])], key=len)

print(answer({example}))
"""
_TEXT = 'text = task["prompt"].format(question=question)'
_LISTING_TEXT = """listed = "\\n".join(f"{chr(65 + index)}. {one}" for index, one in enumerate(choices))
    text = task["prompt"].format(question=question, choices=listed)"""
_ROUTED_LM = """\
from drllm_jax import RoutedLM

lm = RoutedLM.from_pretrained({folder}, dtype="float32")  # fetches the base model
print({call})
"""


def snippet(location: str, kind: str, prompts: Mapping[str, Mapping[str, Any]]) -> str:
    """For the first task of `prompts`. It loads float32, in which PyTorch and JAX give the same tokens."""
    name, style = next((name, Style.from_json(record)) for name, record in prompts.items())
    folder, task = (json.dumps(text, ensure_ascii=False) for text in (location, name))
    if kind == "routers":
        call = 'lm.classify(["Your text"])' if style.kind == "labels" else 'lm.generate(["Your prompt"])[0].text'
        return _ROUTED_LM.format(folder=folder, call=call)
    is_routed, lists_choices = kind == "routed", "{choices}" in style.template
    trust, text = ", trust_remote_code=True" * is_routed, _LISTING_TEXT if lists_choices else _TEXT
    code = _TRANSFORMERS.format(folder=folder, trust=trust, manifest=manifest.NAME, task=task)
    if style.kind in ("labels", "choices"):
        code += _LOGPROBS.format(lengths=", prompt_lengths=len(prompt)" * is_routed)
        return code + (_CLASSIFY if style.kind == "labels" else _CHOOSE.format(text=text))
    arguments, example = "question", '"Your text"' if style.kind == "text" else '"Your question"'
    if lists_choices:
        arguments, example = f"{arguments}, choices", f'{example}, ["one choice", "another"]'
    return code + _ANSWER.format(arguments=arguments, text=text, example=example)
