"""The same weights in JAX and in PyTorch: a real model, or random ones at a real shape."""

import copy
import pathlib

import torch
import transformers

from drllm_jax.routes import Route

_FIELDS = (
    *("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"),
    *("vocab_size", "tie_word_embeddings"),
)
SHAPES = {
    "llama-3.2-3b": ("llama", 28, 3072, 8192, 24, 8, 128256, True),
    "llama-3.1-8b": ("llama", 32, 4096, 14336, 32, 8, 128256, False),
    "qwen2.5-7b": ("qwen2", 28, 3584, 18944, 28, 4, 152064, False),
    "toy": ("llama", 6, 64, 128, 4, 2, 2048, True),
}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def save_random(shape: str, folder: pathlib.Path, texts: list[str]) -> str:
    """Needs no network: the tokeniser is learned from `texts`."""
    import tokenizers

    family, *sizes = SHAPES[shape]
    settings = dict(zip(_FIELDS, sizes, strict=True))
    config = transformers.AutoConfig.for_model(family, **settings, max_position_embeddings=8192, eos_token_id=0)
    torch.manual_seed(0)
    with torch.device(DEVICE):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    core = tokenizers.ByteLevelBPETokenizer()
    core.train_from_iterator(texts, vocab_size=2048, special_tokens=["<end>"], show_progress=False)
    template = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant:\n"
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", chat_template=template)
    tokenizer.save_pretrained(folder)
    return str(folder)


class Stock:
    """A stock transformers model whose layer list can be rebuilt for any route, without copying weights."""

    def __init__(self, name: str, dtype: str):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype))
        self.model.to(DEVICE).eval().requires_grad_(False)
        stops = self.model.generation_config.eos_token_id
        self.model.generation_config = transformers.GenerationConfig(eos_token_id=stops, pad_token_id=0)
        self._layers = list(self.model.model.layers)

    def unroll(self, route: Route) -> torch.nn.Module:
        layers = []
        for layer, count in zip(self._layers, route, strict=True):
            for _ in range(count):
                # Shallow copies, so that each pass has a cache slot of its own.
                twin = copy.copy(layer)
                twin._modules = layer._modules | {"self_attn": copy.copy(layer.self_attn)}
                twin.self_attn.layer_idx = len(layers)
                layers.append(twin)
        config = self.model.config
        self.model.model.layers, config.num_hidden_layers = torch.nn.ModuleList(layers), len(layers)
        if getattr(config, "layer_types", None):
            config.layer_types = ["full_attention"] * len(layers)
        return self.model

    @torch.inference_mode()
    def generate(self, prompts: list, route: Route, count: int, **options: object) -> list[list[int]]:
        width = max(map(len, prompts))
        ids = torch.tensor([[0] * (width - len(p)) + list(p) for p in prompts], device=DEVICE)
        mask = torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts], device=DEVICE)
        output = self.unroll(route).generate(ids, attention_mask=mask, max_new_tokens=count, **options)
        return output[:, width:].tolist()
