import dataclasses
import json
import pathlib
import shutil

import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers

from drllm_jax import RoutedLM
from drllm_jax.engine.replicas import Replicas
from drllm_jax.errors import InputError
from drllm_jax.export import folder as exports
from drllm_jax.export import manifest, tensors
from drllm_jax.model.source import Source
from drllm_jax.routing.policy import Plan, Policy
from drllm_jax.routing.routers import Affine
from drllm_jax.storage import Folder
from tests import planted, tiny

V1 = pathlib.Path(__file__).parents[1] / "formats/v1/run/export"
POLICIES = {"gates": tiny.random_gates(), "routers": planted.random_policy()}


def write(folder, files, **notes):
    manifest.replace(Folder(folder), files, notes)
    return Source(str(folder))


def stored(folder):
    return {name: a for file in folder.glob("*.safetensors") for name, a in safetensors.numpy.load_file(file).items()}


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_routed_export_holds_its_base_model(family, folders, tmp_path):
    source = Source(folders(family))
    export = write(tmp_path, exports.routed(source, POLICIES["gates"]))
    assert not export.config["architectures"]  # or `transformers serve` fails
    ours, base = Replicas(export, "float32"), Replicas(source, "float32")
    assert (ours.fingerprint, ours.tokenizer.identity) == (base.fingerprint, base.tokenizer.identity)


@pytest.mark.parametrize("kind", ["routed", "routers", "unrolled"])
@pytest.mark.parametrize("policy", POLICIES.values(), ids=POLICIES)
def test_policies_and_prompts_come_back_and_sizes_are_known(policy, kind, model, tmp_path):
    source, notes = Source(model), {"prompts": {"custom": {}}} | ({"model": {"name": "a"}} if kind == "routers" else {})
    if kind == "unrolled":
        policy = policy if policy.gates else Policy.fixed((2, 0, 0, 1), tiny.WIDTH)
        files = exports.unrolled(source, policy.only_plan, [])
    else:
        files = exports.routed(source, policy) if kind == "routed" else exports.routers(policy)
    found, found_notes = exports.read(write(tmp_path, files, **notes))
    assert found_notes == notes
    assert found is None if kind == "unrolled" else found.identity == policy.identity
    assert exports.size(source, policy, kind) == sum(array.nbytes for array in stored(tmp_path).values())
    assert exports.read(source) is None


def test_a_vision_tower_is_left_out(folders, tmp_path):
    base = pathlib.Path(shutil.copytree(folders("gemma3_text"), tmp_path / "base"))
    text = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": text}))
    named = {f"language_model.{name}": array for name, array in stored(base).items()}
    safetensors.numpy.save_file(named | {"vision_tower.weight": np.ones(3)}, base / "model.safetensors")
    for kind, name in (("with", base), ("without", folders("gemma3_text"))):
        write(tmp_path / kind, exports.unrolled(Source(str(name)), POLICIES["gates"].only_plan, []))
    np.testing.assert_equal(stored(tmp_path / "with"), stored(tmp_path / "without"))
    assert Source(str(tmp_path / "with")).config == Source(str(tmp_path / "without")).config


def test_version_1_opens():
    policy, notes = exports.read(Source(str(V1)))
    assert policy.routers.pooling == "summary" and policy.routers.domain and list(notes["prompts"]) == ["custom"]


@pytest.mark.parametrize("lost", ["routers.2.bias", "routers.0.linear2.weight", "gates.domain.limit", "gates.scales"])
def test_a_missing_tensor_is_refused(lost, tmp_path):
    write(tmp_path, exports.routers(POLICIES[lost.split(".")[0]]), model={})
    kept = {name: array for name, array in stored(tmp_path).items() if name != f"model.{lost}"}
    safetensors.numpy.save_file(kept, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match="lacks some"):
        exports.read(Source(str(tmp_path)))


def test_the_authors_names_shards_and_transposed_arrays(model, tmp_path, monkeypatch):
    first, second = (routers := POLICIES["routers"].routers).mlp
    policy = Policy(dataclasses.replace(routers, mlp=(Affine(np.asfortranarray(first.weight), first.bias), second)))
    monkeypatch.setattr(tensors, "_SHARD_BYTES", 400_000)
    write(tmp_path, exports.routed(Source(model), policy))
    found = stored(tmp_path)
    shapes = {
        part: found[f"model.routers.3.linear{part}"].shape for part in ("1.weight", "1.bias", "2.weight", "2.bias")
    }
    assert shapes == {"1.weight": (128, 64), "1.bias": (128,), "2.weight": (3, 128), "2.bias": (3,)}
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    np.testing.assert_array_equal(found["model.routers.3.linear1.weight"], first.weight[3])
    np.testing.assert_equal(RoutedLM.from_pretrained(tmp_path).policy.arrays(), policy.arrays())


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("qwen2", {"layer_types": ["full_attention"] + ["sliding_attention"] * 2, "max_window_layers": 1}),
        ("smollm3", {"layer_types": ["sliding_attention"] + ["full_attention"] * 2, "no_rope_layers": [0, 1, 1]}),
        ("gemma3_text", {"layer_types": ["full_attention"] + ["sliding_attention"] * 2}),
        ("qwen3_moe", {"mlp_only_layers": [0], "decoder_sparse_step": 1}),
        ("qwen3_5_text", {"layer_types": ["full_attention"] + ["linear_attention"] * 2}),
    ],
)
def test_a_stock_export_rewrites_what_is_listed_by_layer(family, expected, folders, tmp_path):
    export = write(tmp_path, exports.unrolled(Source(folders(family)), Plan((0, 1, 2, 0)), []))
    assert export.config.items() >= (expected | {"num_hidden_layers": 3}).items()
    assert not list(tmp_path.glob("*.py")) and "auto_map" not in export.config
    Replicas(export, "float32").check()


def test_a_stock_export_of_recurrent_layers_alone_generates(folders, tmp_path):
    write(tmp_path, exports.unrolled(Source(folders("qwen3_5_text")), Plan((1, 0, 1, 0)), []))
    assert tiny.greedy(tiny.stock(tmp_path), [5, 6], 2)


def test_gates_fold_into_16_bit_weights_without_rounding(tmp_path, model):
    base = shutil.copytree(model, tmp_path / "base")
    tiny.stock(model).to(torch.bfloat16).save_pretrained(base)
    plan, ids = POLICIES["gates"].only_plan, torch.tensor(tiny.random_prompts([12]))
    write(tmp_path / "export", exports.unrolled(Source(str(base)), plan, []))
    with torch.no_grad():
        expected = tiny.unrolled(tiny.stock(base), plan.route, plan.scales)(ids).logits
        np.testing.assert_allclose(tiny.stock(tmp_path / "export")(ids).logits, expected, atol=1e-4)
    widened = {name.split(".")[-2] for name, a in stored(tmp_path / "export").items() if a.dtype == np.float32}
    assert widened == {"o_proj", "down_proj"}


def test_a_tokeniser_without_a_pad_token_pads_and_keeps_its_date(model, tmp_path):
    base = shutil.copytree(model, tmp_path / "base")
    settings = json.loads((base / "tokenizer_config.json").read_text())
    (base / "tokenizer_config.json").write_text(json.dumps(settings | {"pad_token": None}))
    (base / "chat_template.jinja").write_text("\n{{ strftime_now('%d %B %Y') }} {{ messages[0].content }}")
    export = write(tmp_path / "export", exports.unrolled(Source(str(base)), Plan((1, 0, 1, 1)), []))
    tokenizer = transformers.AutoTokenizer.from_pretrained(export.name)
    assert tokenizer(["red", "red cat dog"], padding=True).input_ids[0][-1] == tokenizer.eos_token_id
    assert tokenizer.apply_chat_template([{"role": "user", "content": "hi"}], tokenize=False) == "\n26 July 2024 hi"
    assert export.read_json("generation_config.json")["pad_token_id"] == tokenizer.eos_token_id
