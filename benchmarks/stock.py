"""The other side: a stock transformers model."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
import transformers

from drllm_jax.routes import Route, dense

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Stock:
    """Its layer list can be rebuilt for any route, without copying weights."""

    def __init__(self, name: str, dtype: str):
        self.dtype = dtype
        self._model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype))
        self._model.to(DEVICE).eval().requires_grad_(False)
        # Given a strided slice, a frozen head would copy its weights for each row, as a freshly loaded one does not.
        self._model.lm_head.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
        stops = self._model.generation_config.eos_token_id
        self._model.generation_config = transformers.GenerationConfig(eos_token_id=stops, pad_token_id=0)
        self._layers = list(self._model.model.layers)
        self._route = dense(len(self._layers))

    def unrolled(self, route: Route | None = None) -> Any:
        """The model with that route, by default the dense one, until the next call."""
        route, model = route or dense(len(self._layers)), self._model
        if route != self._route:
            layers: list[torch.nn.Module] = []
            for layer, count in zip(self._layers, route, strict=True):
                for _ in range(count):
                    # Shallow copies, so that each pass has a cache slot of its own.
                    twin = copy.copy(layer)
                    twin._modules = layer._modules | {"self_attn": copy.copy(layer.self_attn)}
                    twin.self_attn.layer_idx = len(layers)
                    layers.append(twin)
            model.model.layers, model.config.num_hidden_layers = torch.nn.ModuleList(layers), len(layers)
            if getattr(model.config, "layer_types", None):
                model.config.layer_types = ["full_attention"] * len(layers)
            self._route = route
        return model

    @torch.inference_mode()
    def generate(
        self, prompts: Sequence[Sequence[int]], count: int, route: Route | None = None, **options: Any
    ) -> list[list[int]]:
        width = max(map(len, prompts))
        ids = torch.tensor([[0] * (width - len(prompt)) + list(prompt) for prompt in prompts], device=DEVICE)
        mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=DEVICE)
        output = self.unrolled(route).generate(ids, attention_mask=mask, max_new_tokens=count, **options)
        return output[:, width:].tolist()


def logprobs(model: Any, pairs: Sequence[tuple[Sequence[int], Sequence[int]]]) -> torch.Tensor:
    """Each (prompt, reply)'s summed log-probability, in one padded batch. The head runs only where it is read."""
    ids = padded([[*prompt, *reply[:-1]] for prompt, reply in pairs])
    read = [(row, len(p) - 1 + at, token) for row, (p, reply) in enumerate(pairs) for at, token in enumerate(reply)]
    rows, columns, targets = torch.tensor(read, device=DEVICE).T
    # With padding on the right, causal attention needs no mask.
    logits = model.lm_head(model.model(ids, use_cache=False).last_hidden_state[rows, columns]).float()
    each = -torch.nn.functional.cross_entropy(logits, targets, reduction="none")
    return torch.zeros(len(pairs), device=DEVICE).index_add(0, rows, each)


def padded(rows: Sequence[Sequence[int]]) -> torch.Tensor:
    width = max(map(len, rows))
    return torch.tensor([[*row, *[0] * (width - len(row))] for row in rows], device=DEVICE)
