"""Dr.LLM routing around transformers' own decoder layers. It needs only torch and transformers.

The policy, routers or gates, decides once for each row, from its prompt. `forward` and `generate` take two more
arguments:

    prompt_lengths  how many of each row's unpadded tokens are the prompt (default: all that are given)
    routes          a count of 0, 1 or 2 for each row and layer, instead of the whole policy, gates included

An export's copy of this file ends with the classes of its model's family.
"""

import contextvars
import copy
import functools
from typing import Any

import torch
import transformers
from torch import nn
from transformers.cache_utils import DynamicLayer

EXECUTE = 1
BASE = -1  # the profile of a prompt that falls back
# The argument is `past_key_values` in transformers 4, and `cache` in later releases of 5.
CACHE_NAMES = ("cache", "past_key_values")
# The running layer's gates, [rows, 2, width]. Hooks get no arguments, and threads may share a model.
SCALES: contextvars.ContextVar[torch.Tensor | None] = contextvars.ContextVar("scales", default=None)


def _constant(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.zeros(shape), requires_grad=False)


def _mean(prompt: torch.Tensor) -> torch.Tensor:
    """Without the first token, whose huge activations would drown the rest."""
    return prompt[min(len(prompt) - 1, 1) :].mean(0)


def _summary(prompt: torch.Tensor) -> torch.Tensor:
    return torch.cat([prompt[-1], _mean(prompt)])


class Domain(nn.Module):
    """Where the training prompts' features lie."""

    def __init__(self, *shape: int):
        super().__init__()
        self.mean, self.scale, self.limit = _constant(*shape), _constant(*shape), _constant(*shape[:-1], 1)

    def distance(self, features: torch.Tensor) -> torch.Tensor:
        return ((features - self.mean) / self.scale).square().mean(-1)


class Router(nn.Module):
    def __init__(self, policy: dict[str, Any], width: int):
        super().__init__()
        self.policy = policy
        for index, (into, out) in enumerate(zip(policy["sizes"], policy["sizes"][1:], strict=False), 1):
            self.add_module(f"linear{index}", nn.Linear(into, out))
        self.bias = _constant(3)
        self.domain = Domain(2 * width) if policy["has_domain"] else None

    def forward(self, prompt: torch.Tensor) -> int:
        """The count for one prompt's states, [tokens, width]."""
        if self.policy["pooling"] == "summary":
            x = _summary(prompt)[None]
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
        return self.domain is not None and bool(self.domain.distance(_summary(prompt)) > self.domain.limit)


class Gates(nn.Module):
    """A profile is a route with its gates. Each template has one, or one for each of several depths."""

    routes: torch.Tensor
    endings: torch.Tensor  # each template's last tokens, last first; -1 matches any

    def __init__(self, policy: dict[str, Any], width: int):
        super().__init__()
        templates, depths, layers = policy["profiles"], policy.get("depths", 1), policy["layers"]
        self.scales, self.domain = _constant(templates * depths, layers, 2, width), Domain(templates, width)
        self.preference = _constant(templates, depths, width + 1) if "depths" in policy else None
        self.register_buffer("routes", torch.zeros(templates * depths, layers, dtype=torch.long))
        self.register_buffer("endings", torch.zeros(templates, policy["ending"], dtype=torch.long))
        self.fallback = policy["fallback"]

    def forward(self, tokens: torch.Tensor, embeddings: torch.Tensor) -> int:
        """The profile of the nearest template which one prompt ends in and is within the limit of."""
        ending = tokens.flip(0)[: self.endings.shape[1]].to(self.endings.device)
        ending = nn.functional.pad(ending, (0, self.endings.shape[1] - len(ending)), value=-1)
        ends_alike = ((self.endings < 0) | (self.endings == ending)).all(-1)
        distance = self.domain.distance(_mean(embeddings))
        fits = ends_alike & (distance <= self.domain.limit[:, 0])
        if self.fallback and not fits.any():
            return BASE
        rank = 2 * fits + ends_alike
        nearest = int(distance.masked_fill(rank < rank.max(), torch.inf).argmin())
        if self.preference is None:
            return nearest
        own = self.preference[nearest]
        return nearest * len(own) + int((own[:, :-1] @ _mean(embeddings) + own[:, -1]).argmax())


def _apply_gate(part: int, _: nn.Module, __: Any, output: Any) -> Any:
    """A hook on what a layer's attention (part 0) or MLP (part 1) adds to the residual stream."""
    if (scales := SCALES.get()) is None:
        return output
    y = output[0] if isinstance(output, tuple) else output  # experts return their logits too in transformers 4
    y = (y * scales[:, None, part].to(y.device)).to(y.dtype)
    return (y, *output[1:]) if isinstance(output, tuple) else y


class Routing:
    """The decisions of one forward call, and its use of the cache.

    The cache gets one slot for each pass that runs, after slot 0. That holds each row's route and profile, once for
    each token. So they follow when beams are reordered, and the slot that gives the length is never skipped.
    """

    def __init__(self, model: Any, tokens: Any, mask: Any, prompt_lengths: Any, routes: Any):
        self.routers, self.gates, self.depth = model.routers, model.gates, len(model.layers)
        self.tokens, self.mask, self.prompt_lengths = tokens, mask, prompt_lengths
        self.routes: Any = None if routes is None else torch.as_tensor(routes).tolist()
        self.open_rows: list[int] = []  # those that a router may still edit

    def counts(self, layer: int, x: torch.Tensor, cache: Any) -> list[int]:
        """Each row's count for the layer that `x` enters."""
        if layer == 0:
            self._start(x, cache)
        for row in list(self.open_rows):
            router, prompt = self.routers[layer], self._prompt(x, row).float()
            edits = sum(count != EXECUTE for count in self.routes[row])
            if edits >= router.policy["max_edits"] or (not edits and router.is_outside(prompt)):
                self.open_rows.remove(row)
            else:
                seen = self._prompt(self.embeddings, row).float() if router.policy["embeddings_only"] else prompt
                self.routes[row][layer] = router(seen)
        if layer == self.depth - 1 and cache is not None:
            decided = [[*route, profile] for route, profile in zip(self.routes, self.profiles, strict=True)]
            stored = x.new_tensor(decided, dtype=torch.float32)[:, None, None].expand(-1, 1, x.shape[1], -1)
            cache.update(stored, stored, 0)
        return [route[layer] for route in self.routes]

    def scales(self, layer: int) -> torch.Tensor | None:
        if all(profile == BASE for profile in self.profiles):
            return None
        scales = self.gates.scales[:, layer]
        return torch.cat([scales, torch.ones_like(scales[:1])])[self.profiles]  # BASE picks the ones

    def next_slot(self, layer: int, cache: Any) -> Any:
        """The cache as a stock layer should see it: under the layer's own number lies this pass's slot."""
        self.passes += 1
        if self.passes == len(cache.layers):
            cache.layers.append(copy.deepcopy(cache.blank_slots[layer]) if cache.blank_slots else DynamicLayer())
        view = copy.copy(cache)
        view.layers = [cache.layers[self.passes]] * self.depth
        return view

    def _start(self, x: torch.Tensor, cache: Any) -> None:
        self.passes, self.profiles = 0, [BASE] * len(x)
        if cache is not None:
            if not isinstance(cache, transformers.DynamicCache) or cache.offloading:
                raise ValueError("a routed model needs the default, dynamic cache")
            if cache.get_seq_length():
                decided = cache.layers[0].keys[:, 0, 0].long()
                self.routes, self.profiles = decided[:, :-1].tolist(), decided[:, -1].tolist()
                return
            # The stock slots know which layers have a window, or a recurrent state.
            cache.blank_slots, cache.layers = getattr(cache, "blank_slots", cache.layers), [DynamicLayer()]
        if self.routes is None:
            self._decide_at_embeddings(x)
        elif [len(route) for route in self.routes] != [self.depth] * len(x) or not all(
            count in (0, 1, 2) for route in self.routes for count in route
        ):
            raise ValueError(f"routes must give each of {len(x)} rows {self.depth} counts of 0, 1 or 2")

    def _decide_at_embeddings(self, x: torch.Tensor) -> None:
        if self.mask is not None and getattr(self.mask, "ndim", 0) != 2:
            raise ValueError("a routed model needs a two-dimensional attention mask")
        self.routes, self.embeddings = [[EXECUTE] * self.depth for _ in x], x
        rows = [row for row in range(len(x)) if len(self._prompt(x, row))]
        if self.gates is None:
            self.open_rows = rows
            return
        if self.tokens is None:
            raise ValueError("gates are chosen by a prompt's tokens, so pass input_ids instead of inputs_embeds")
        for row in rows:
            self.profiles[row] = profile = self.gates(self._prompt(self.tokens, row), self._prompt(x, row).float())
            if profile != BASE:
                self.routes[row] = self.gates.routes[profile].tolist()

    def _prompt(self, x: torch.Tensor, row: int) -> torch.Tensor:
        own = x[row] if self.mask is None else x[row, self.mask[row].bool().to(x.device)]
        if self.prompt_lengths is not None:
            own = own[: int(torch.as_tensor(self.prompt_lengths).expand(len(x))[row])]
        return own.detach()


class RoutedLayer:
    """Mixed into a stock decoder layer."""

    number: int

    def forward(self, x: torch.Tensor, *args: Any, routing: Routing, **kwargs: Any) -> Any:
        name = next((name for name in CACHE_NAMES if kwargs.get(name) is not None), None)
        cache = kwargs[name] if name else None
        counts = routing.counts(self.number, x, cache)
        SCALES.set(routing.scales(self.number))
        for count in range(1, max(counts) + 1):
            slot = {name: routing.next_slot(self.number, cache)} if name else {}
            y = super().forward(x, *args, **kwargs | slot)  # type: ignore[misc]
            y = y[0] if isinstance(y, tuple) else y
            x = y if min(counts) >= count else torch.where(x.new_tensor(counts)[:, None, None] >= count, y, x)
        return (x,) if self.returns_tuple else x

    @functools.cached_property
    def returns_tuple(self) -> bool:
        """As Gemma 3's layers do in transformers 4."""
        return transformers.__version__.startswith("4.") and type(self).__name__.startswith("Gemma")


def _start_routing(model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    named = dict(zip(("input_ids", "attention_mask"), args, strict=False)) | kwargs
    given = [kwargs.pop(name, None) for name in ("prompt_lengths", "routes")]
    return args, {"routing": Routing(model, named.get("input_ids"), named.get("attention_mask"), *given)} | kwargs


def _load_like(model_type: str, stock_type: str) -> None:
    """transformers 5 rearranges some checkpoints as it loads them, such as experts, and goes by the model type."""
    if not transformers.__version__.startswith("4."):
        from transformers import conversion_mapping

        if conversions := conversion_mapping.get_checkpoint_conversion_mapping(stock_type):
            conversion_mapping.register_checkpoint_conversion_mapping(model_type, conversions, overwrite=True)


class RoutedCausalLM:
    """Mixed into a stock causal language model."""

    model: Any
    _can_compile_fullgraph = False

    def __init__(self, config: Any):
        super().__init__(config)  # type: ignore[call-arg]
        model, policy, width = self.model, config.drllm["policy"], config.hidden_size
        stock = type(model.layers[0])
        routed = type(stock.__name__, (RoutedLayer, stock), {})
        for number, layer in enumerate(model.layers):
            layer.__class__, layer.number = routed, number
        if "profiles" in policy:
            model.routers, model.gates = None, Gates(policy, width)
            for layer, outlets in zip(model.layers, config.drllm["outlets"], strict=True):
                for part, outlet in enumerate(outlets):
                    layer.get_submodule(outlet).register_forward_hook(functools.partial(_apply_gate, part))
        else:
            model.routers, model.gates = nn.ModuleList(Router(policy, width) for _ in model.layers), None
        self._keep_in_fp32_modules_strict = ["routers", "gates.scales", "gates.domain", "gates.preference"]
        model.register_forward_pre_hook(_start_routing, with_kwargs=True)
        _load_like(config.model_type, config.drllm["base"]["model_type"])

    @torch.no_grad()
    def route(self, input_ids: torch.Tensor, attention_mask: Any = None, prompt_lengths: Any = None) -> list:
        """One tuple of counts for each row."""
        routing = Routing(self.model, input_ids, attention_mask, prompt_lengths, None)
        self.model(input_ids=input_ids, attention_mask=attention_mask, use_cache=False, routing=routing)
        return [tuple(route) for route in routing.routes]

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
