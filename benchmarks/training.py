"""The paper's 25 epochs, against a backbone pass for each example in each epoch."""

import tempfile

import numpy as np
import torch

from benchmarks import questions
from benchmarks.bench import Bench, seconds
from benchmarks.models import DEVICE, Stock
from drllm_jax import routes
from drllm_jax.inference.wave import Request
from drllm_jax.storage import Folder
from drllm_jax.train import features, paper


def torch_step(stock: Stock, routers: torch.nn.ModuleList, optimiser: torch.optim.Optimizer, prompts: list) -> None:
    """A whole batch shares one backbone pass, although labelled routes would differ. That favours PyTorch."""
    width = max(map(len, prompts))
    ids = torch.tensor([[*prompt, *[0] * (width - len(prompt))] for prompt in prompts], device=DEVICE)
    with torch.no_grad():
        backbone = stock.unroll(routes.dense(len(routers))).model
        states = torch.stack(backbone(ids, output_hidden_states=True, use_cache=False).hidden_states[:-1])
        pooled = [
            states[:, row, : len(p) // 8 * 8].float().unflatten(1, (8, -1)).mean(2) for row, p in enumerate(prompts)
        ]
    logits = torch.stack([router(x).mean(1) for router, x in zip(routers, torch.stack(pooled, 1), strict=True)])
    surprise = -logits.log_softmax(-1)[..., 1]
    optimiser.zero_grad()
    loss = ((1 - (-surprise).exp()) ** 2 * surprise).mean()
    loss.backward()
    optimiser.step()
    loss.item()


def run(bench: Bench) -> None:
    for dtype in bench.ours:
        _one(bench, dtype)


def _one(bench: Bench, dtype: str) -> None:
    lm, recipe = bench.ours[dtype], paper.Recipe()
    spec, menu = lm.replicas.spec, routes.one_edit_routes(lm.num_layers)
    prompts = [question.prompt for question in questions.ask("arc", bench.root, lm.tokenizer)[: 32 * bench.scale]]
    labels = [menu[index] for index in np.random.default_rng(0).integers(len(menu), size=len(prompts))]

    def train() -> None:
        windows = features.pool(lm.replicas.decoders[0], list(map(Request, prompts, labels)), 8, spec.num_layers)
        data = paper.Labelled(windows, np.array(list(map(len, prompts))), np.array(labels, np.int32))
        with tempfile.TemporaryDirectory() as scratch:
            paper.fit(data, np.arange(len(prompts)), np.arange(0), recipe, seed=0, progress=Folder(scratch))

    ours = recipe.epochs * len(prompts) / bench.time(train)
    nn = torch.nn
    routers = nn.ModuleList(
        nn.Sequential(nn.Linear(spec.width, 128), nn.GELU("tanh"), nn.Linear(128, 3)) for _ in range(spec.num_layers)
    ).to(DEVICE)
    optimiser = torch.optim.AdamW(routers.parameters())
    torch_step(bench.theirs[dtype], routers, optimiser, [prompts[0][:8]])
    # One step, on the middle half by length: batching by length would spare PyTorch most padding.
    middle = sorted(prompts, key=len)[len(prompts) // 2 - 8 :][:16]
    theirs = 16 / seconds(lambda: torch_step(bench.theirs[dtype], routers, optimiser, middle))
    bench.compare("training, 25 epochs with pooling", dtype, "examples/s", ours, theirs)
