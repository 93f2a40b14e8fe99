"""Dr.LLM routing around transformers' own Llama and Qwen layers. It needs only torch and transformers.

Routers decide once for each row, from its prompt. `forward` and `generate` take two more arguments:

    prompt_lengths  how many of each row's unpadded tokens are the prompt (default: all that are given)
    routes          a count of 0, 1 or 2 for each row and layer, instead of the routers' choice
"""

from typing import Any

import torch
from torch import nn
from transformers import (
    DynamicCache,
    LlamaConfig,
    LlamaForCausalLM,
    Qwen2Config,
    Qwen2ForCausalLM,
    Qwen3Config,
    Qwen3ForCausalLM,
)
from transformers.cache_utils import DynamicLayer

EXECUTE = 1
# The argument is `past_key_values` in transformers 4, and `cache` in later releases of 5.
CACHE_NAMES = ("cache", "past_key_values")


def _constant(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.zeros(shape), requires_grad=False)


class Router(nn.Module):
    def __init__(self, policy: dict[str, Any], width: int):
        super().__init__()
        self.policy = policy
        for index, (into, out) in enumerate(zip(policy["sizes"], policy["sizes"][1:], strict=False), 1):
            self.add_module(f"linear{index}", nn.Linear(into, out))
        self.bias = _constant(3)
        if policy["has_domain"]:
            shapes = {"mean": (2 * width,), "scale": (2 * width,), "limit": (1,)}
            self.domain = nn.ParameterDict({name: _constant(*shape) for name, shape in shapes.items()})

    def forward(self, prompt: torch.Tensor) -> int:
        """The count for one prompt's states, [tokens, width]."""
        if self.policy["pooling"] == "summary":
            x = self.summarise(prompt)[None]
        else:
            windows = min(self.policy["windows"], len(prompt))
            x = prompt[: len(prompt) // windows * windows].unflatten(0, (windows, -1)).mean(1)
        for index in range(1, len(self.policy["sizes"])):
            linear = getattr(self, f"linear{index}")
            x = nn.functional.gelu(x, approximate="tanh") if index > 1 else x
            x = nn.functional.linear(x, linear.weight.float(), linear.bias.float())
        probabilities = (x.mean(0) + self.bias).softmax(-1)
        # The knob runs from all skip (-1) over the router's own (-0.5) and all execute (0.5) to all repeat (1).
        knob = self.policy["knob"]
        skip, repeat = max(-2 * knob - 1, 0), max(2 * knob - 1, 0)
        execute = min(max(knob + 0.5, 0), 1) - repeat
        own = 1 - skip - execute - repeat
        return int((own * probabilities + probabilities.new_tensor([skip, execute, repeat])).argmax())

    def is_outside(self, prompt: torch.Tensor) -> bool:
        if not self.policy["has_domain"]:
            return False
        standardised = (self.summarise(prompt) - self.domain["mean"]) / self.domain["scale"]
        return bool(standardised.square().mean() > self.domain["limit"])

    @staticmethod
    def summarise(prompt: torch.Tensor) -> torch.Tensor:
        return torch.cat([prompt[-1], prompt[min(len(prompt) - 1, 1) :].mean(0)])


class Slot:
    """Shows a stock layer one slot of the cache, so that each pass of a repeat has its own."""

    def __init__(self, cache: DynamicCache, index: int):
        self.cache, self.index = cache, index

    def update(self, keys: torch.Tensor, values: torch.Tensor, _: int, *args: Any, **kwargs: Any) -> Any:
        while len(self.cache.layers) <= self.index:
            self.cache.layers.append(DynamicLayer())
        return self.cache.update(keys, values, self.index, *args, **kwargs)


class Routing:
    """The routes of one forward call.

    Slot 0 of the cache holds them, once for each token. So they follow the cache when beams are reordered,
    and the slot from which transformers reads the length is never skipped.
    """

    def __init__(self, routers: nn.ModuleList, mask: Any, prompt_lengths: Any, routes: Any):
        self.routers, self.mask, self.prompt_lengths = routers, mask, prompt_lengths
        self.routes = None if routes is None else torch.as_tensor(routes).tolist()
        self.undecided: list[int] = []

    def counts(self, layer: int, x: torch.Tensor, cache: DynamicCache | None) -> list[int]:
        if layer == 0:
            self._begin(x, cache)
        router, routes = self.routers[layer], self.routes
        assert routes is not None
        for row in list(self.undecided):
            edits = sum(count != EXECUTE for count in routes[row])
            prompt = self._prompt(x, row)
            if not len(prompt) or edits >= router.policy["max_edits"] or (not edits and router.is_outside(prompt)):
                self.undecided.remove(row)
            else:
                embeddings_only = router.policy["embeddings_only"]
                routes[row][layer] = router(self._prompt(self.embeddings, row) if embeddings_only else prompt)
        if layer == len(self.routers) - 1 and cache is not None:
            stored = x.new_tensor(routes)[:, None, None].expand(-1, 1, x.shape[1], -1)
            cache.update(stored, stored, 0)
        return [route[layer] for route in routes]

    def _begin(self, x: torch.Tensor, cache: DynamicCache | None) -> None:
        if cache is not None and not isinstance(cache, DynamicCache):
            raise ValueError("a routed model needs the default, dynamic cache")
        layers = len(self.routers)
        if cache is not None and cache.get_seq_length():
            self.routes = cache.layers[0].keys[:, 0, 0].long().tolist()
        elif self.routes is None:
            if self.mask is not None and getattr(self.mask, "ndim", 0) != 2:
                raise ValueError("the routers need a two-dimensional attention mask")
            self.routes, self.undecided = [[EXECUTE] * layers for _ in x], list(range(len(x)))
            self.embeddings = x
        elif [len(route) for route in self.routes] != [layers] * len(x) or not all(
            count in (0, 1, 2) for route in self.routes for count in route
        ):
            raise ValueError(f"routes must give each of {len(x)} rows {layers} counts of 0, 1 or 2")

    def _prompt(self, x: torch.Tensor, row: int) -> torch.Tensor:
        tokens = x[row] if self.mask is None else x[row, self.mask[row].bool().to(x.device)]
        if self.prompt_lengths is not None:
            tokens = tokens[: int(torch.as_tensor(self.prompt_lengths).expand(len(x))[row])]
        return tokens.detach().float()


class RoutedLayer:
    """Mixed into a stock decoder layer."""

    self_attn: Any

    def forward(self, x: torch.Tensor, *args: Any, routing: Routing, **kwargs: Any) -> torch.Tensor:
        layer = self.self_attn.layer_idx
        name = next((name for name in CACHE_NAMES if kwargs.get(name) is not None), None)
        cache = kwargs[name] if name else None
        counts = routing.counts(layer, x, cache)
        for count in range(1, max(counts) + 1):
            slot = {name: Slot(cache, 2 * layer + count)} if name else {}
            y = super().forward(x, *args, **kwargs | slot)  # type: ignore[misc]
            x = y if min(counts) >= count else torch.where(x.new_tensor(counts)[:, None, None] >= count, y, x)
        return x


def _start_routing(model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    mask = args[1] if len(args) > 1 else kwargs.get("attention_mask")
    given = [kwargs.pop(name, None) for name in ("prompt_lengths", "routes")]
    return args, {"routing": Routing(model.routers, mask, *given)} | kwargs


class RoutedCausalLM:
    """Mixed into a stock causal language model."""

    model: Any
    _can_compile_fullgraph = False

    def __init__(self, config: Any):
        super().__init__(config)  # type: ignore[call-arg]
        layers, stock = self.model.layers, type(self.model.layers[0])
        routed = type(stock.__name__, (RoutedLayer, stock), {})
        for layer in layers:
            layer.__class__ = routed
        self.model.routers = nn.ModuleList(Router(config.drllm["policy"], config.hidden_size) for _ in layers)
        self._keep_in_fp32_modules_strict = ["routers"]
        self.model.register_forward_pre_hook(_start_routing, with_kwargs=True)

    @torch.no_grad()
    def route(self, input_ids: torch.Tensor, attention_mask: Any = None, prompt_lengths: Any = None) -> list:
        """One tuple of counts for each row."""
        routing = Routing(self.model.routers, attention_mask, prompt_lengths, None)
        self.model(input_ids=input_ids, attention_mask=attention_mask, use_cache=False, routing=routing)
        return [tuple(route) for route in routing.routes or ()]

    def generate(self, inputs: Any = None, *args: Any, **kwargs: Any) -> Any:
        # The prompt's end is passed on, so that the route also holds without a cache, and with drafts.
        given = next((x for x in (inputs, kwargs.get("input_ids"), kwargs.get("inputs_embeds")) if x is not None), None)
        if given is not None:
            mask, lengths = kwargs.get("attention_mask"), kwargs.get("prompt_lengths")
            lengths = lengths if lengths is not None else given.shape[1] if mask is None else mask.sum(-1)
            kwargs["prompt_lengths"] = torch.as_tensor(lengths).expand(len(given))
        if kwargs.get("routes") is not None:
            kwargs["routes"] = torch.as_tensor(kwargs["routes"])  # tensors are repeated for beams
        return super().generate(inputs, *args, **kwargs)  # type: ignore[misc]

    def prepare_inputs_for_generation(
        self,
        *args: Any,
        inputs_embeds: Any = None,
        prompt_lengths: Any = None,
        routes: Any = None,
        **kwargs: Any,
    ) -> dict[str, Any]:
        inputs = super().prepare_inputs_for_generation(*args, inputs_embeds=inputs_embeds, **kwargs)  # type: ignore[misc]
        return inputs | {"prompt_lengths": prompt_lengths, "routes": routes}


# Each family has a model type of its own, so that loading without this file fails instead of running dense.
class RoutedLlamaConfig(LlamaConfig):
    model_type = "drllm_llama"


class RoutedLlamaForCausalLM(RoutedCausalLM, LlamaForCausalLM):
    config_class = RoutedLlamaConfig


class RoutedQwen2Config(Qwen2Config):
    model_type = "drllm_qwen2"


class RoutedQwen2ForCausalLM(RoutedCausalLM, Qwen2ForCausalLM):
    config_class = RoutedQwen2Config


class RoutedQwen3Config(Qwen3Config):
    model_type = "drllm_qwen3"


class RoutedQwen3ForCausalLM(RoutedCausalLM, Qwen3ForCausalLM):
    config_class = RoutedQwen3Config
