import dataclasses
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
import torch

from drllm_jax import RoutedLM, pipeline, routes
from drllm_jax.errors import InputError
from drllm_jax.export import folder as exports
from drllm_jax.model.router import Linear
from drllm_jax.model.source import Source
from drllm_jax.storage import Folder
from tests import planted, tiny

POLICIES = {
    "llama": planted.random_policy(),
    "qwen2": planted.random_policy(pooling="summary", max_edits=1, seed=1),
    "qwen3": planted.random_policy(depth=3, windows=3, embeddings_only=True, knob=-0.48, seed=2),
}


@pytest.fixture(scope="module")
def exported(folders, finished, tmp_path_factory):
    """Each export's folder, with the JAX model that it was made from and that model's base folder."""
    made = {str(finished / "export"): (RoutedLM.from_run(finished), folders("llama"))}
    for family, policy in POLICIES.items():
        folder = tmp_path_factory.mktemp(f"export_{family}")
        exports.write_routed(Folder(folder), Source(folders(family)), policy, {})
        replicas = RoutedLM.from_pretrained(folders(family), dtype="float32").replicas
        made[str(folder)] = (RoutedLM(replicas, policy), folders(family))
    return made


@pytest.fixture(scope="module")
def prompts(lm, finished):
    rows = planted.lines(finished / "eval/predictions.jsonl")
    familiar = [row["prompt"] for row in rows if row["method"] == "routed" and row["route"] != "1111"][:2]
    return [list(lm.tokenizer.encode(text)) for text in familiar] + tiny.random_prompts([1, 5, 19, 11, 8, 23])


@pytest.fixture(scope="module", params=["installed", "4.56"])
def libraries(request, pytestconfig):
    if request.param == "installed":
        return ""
    target = pytestconfig.cache.mkdir("transformers-4.56")
    if not (target / "done").exists():
        packages = ["transformers==4.56.2", "tokenizers==0.22.1", "huggingface_hub==0.35.3"]
        subprocess.run(
            [
                sys.executable,
                "-m",
                "pip",
                "install",
                "-q",
                "--no-deps",
                "--upgrade",
                f"--target={target}",
                *packages,
            ],
            check=True,
        )
        (target / "done").touch()
    return str(target)


def until_stop(tokens):
    return tokens[: tokens.index(1) + 1] if 1 in tokens else tokens


def test_pytorch_agrees_with_jax_in_a_fresh_process(exported, prompts, libraries, tmp_path):
    environment = os.environ | {"PYTHONPATH": libraries, "HF_MODULES_CACHE": str(tmp_path)}
    output = tiny.succeed(tiny.ROOT / "tests/export/consumer.py", json.dumps(prompts), *exported, env=environment)
    for found, (lm, base) in zip(json.loads(output.splitlines()[-1]), exported.values(), strict=True):
        replies, stock = lm.generate(prompts, 6), tiny.stock(base)
        assert found["refused"]
        assert len({reply.route for reply in replies}) > 1
        assert [tuple(route) for route in found["routes"]] == [reply.route for reply in replies]
        for key in ("tokens", "uncached"):
            assert list(map(until_stop, found[key])) == [reply.token_ids for reply in replies]
        assert until_stop(found["by_hand"]) == replies[0].token_ids
        assert until_stop(found["given"][0]) == lm.generate(prompts[:1], 6, ["0211"])[0].token_ids
        expected = lm.score_in_detail(prompts, [[7, 8, 9]] * len(prompts))
        for row, (prompt, reply) in enumerate(zip(prompts, replies, strict=True)):
            reference = tiny.unrolled(stock, reply.route)
            logits = reference(torch.tensor([[*prompt, 7, 8]])).logits[0, -1].detach()
            np.testing.assert_allclose(found["logits"][row], logits, atol=1e-3)
            assert expected[row][0] == pytest.approx(tiny.logprob(reference, prompt, [7, 8, 9]), abs=1e-3)
            if row < 3:
                beams = reference.generate(torch.tensor([prompt]), max_new_tokens=6, num_beams=3)[0, len(prompt) :]
                assert until_stop(found["beams"][row]) == beams.tolist()
        assert found["router_types"] == ["torch.float32"]
        assert found["chat"] == lm.tokenizer.chat([{"role": "user", "content": "hi"}])


def test_exports_open_again(exported, prompts):
    for folder, (lm, _) in exported.items():
        assert RoutedLM.from_pretrained(folder, dtype="float32").generate(prompts, 3) == lm.generate(prompts, 3)


def test_the_authors_names_and_transposed_arrays(model, tmp_path, monkeypatch):
    first, second = POLICIES["llama"].mlp
    policy = dataclasses.replace(POLICIES["llama"], mlp=(Linear(np.asfortranarray(first.weight), first.bias), second))
    monkeypatch.setattr(exports, "_SHARD_PARAMETERS", 100_000)
    exports.write_routed(Folder(tmp_path), Source(model), policy, {})
    files = list(tmp_path.glob("*.safetensors"))
    tensors = {name: value for file in files for name, value in safetensors.numpy.load_file(file).items()}
    shapes = {
        part: tensors[f"model.routers.3.linear{part}"].shape for part in ("1.weight", "1.bias", "2.weight", "2.bias")
    }
    assert shapes == {"1.weight": (128, 64), "1.bias": (128,), "2.weight": (3, 128), "2.bias": (3,)} and len(files) > 1
    np.testing.assert_array_equal(tensors["model.routers.3.linear1.weight"], first.weight[3])
    np.testing.assert_equal(RoutedLM.from_pretrained(tmp_path).policy.arrays(), policy.arrays())


def test_unrolled_and_routers_only(model, data, finished, prompts, tmp_path):
    workdir, lm = shutil.copytree(finished, tmp_path / "run"), RoutedLM.from_run(finished)

    def export(**changes):
        pipeline.execute(planted.config(model, data, **changes), str(workdir), ["export"])
        return RoutedLM.from_pretrained(workdir / "export", dtype="float32")

    with pytest.raises(InputError, match=r"export\.route="):
        export(export__format="unrolled")
    expected = lm.generate(prompts[:1], 6, ["2021"])[0].token_ids
    reopened = export(export__format="unrolled", export__route="2021")
    assert reopened.route(prompts[:1]) == [routes.dense(5)] and not list(workdir.glob("export/*.py"))
    assert (
        reopened.generate(prompts[:1], 6)[0].token_ids
        == tiny.greedy(tiny.stock(workdir / "export"), prompts[0], 6)
        == expected
    )

    assert export(export__format="routers").generate(prompts, 3) == lm.generate(prompts, 3)
    stored = safetensors.numpy.load_file(workdir / "export/model.safetensors")
    assert all(name.startswith(exports.ROUTER_PREFIX) for name in stored)
    card = (workdir / "export/README.md").read_text()
    assert "Routing helps" in card and model not in card
