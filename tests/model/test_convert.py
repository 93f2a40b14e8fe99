import gc
import os
import pathlib
import shutil
import weakref

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy

from drllm_jax import RoutedLM
from drllm_jax.engine.replicas import Replicas
from drllm_jax.errors import InputError
from drllm_jax.model import backend, fingerprint
from drllm_jax.model.source import Source
from tests import tiny


@pytest.fixture
def copy(model, tmp_path):
    return pathlib.Path(shutil.copytree(model, tmp_path / "model"))


def test_sharded_weights_give_the_same_model(lm, tmp_path):
    sharded = RoutedLM.from_pretrained(tiny.save_model(tmp_path, shard="200KB"), dtype="float32")
    assert len(sharded.replicas.source.weight_files) > 1
    assert sharded.score(["a b"], [" c"]) == lm.score(["a b"], [" c"])
    assert sharded.replicas.fingerprint == lm.replicas.fingerprint


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"model_type": "gpt2"}, "gpt2"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"sliding_window": 8}, "sliding_window"),
        ({"model_type": "mistral", "layer_types": ["full_attention"] * 4}, "layer_types"),
        ({"model_type": "gemma3_text", "final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"text_config": {"model_type": "qwen3_5_moe_text"}}, "qwen3_5_moe_text"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "architectures"),
        ({"layer_types": ["sliding_attention"] * 4}, "layer_types"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, "dynamic"),
        ({"hidden_size": ...}, "hidden_size"),
        ({"mlp_bias": False}, "unused tensor.*down_proj.bias"),
        ({"num_hidden_layers": 5}, "missing tensor.*layers.4"),
        ({"intermediate_size": 64}, "gate_proj.weight"),
        ({"tie_word_embeddings": True}, "tie_word_embeddings"),
    ],
)
def test_what_cannot_be_computed_is_refused_by_name(copy, change, name):
    tiny.edit_config(copy, **change)
    with pytest.raises(InputError, match=name):
        RoutedLM.from_pretrained(copy)


def test_truncated_weights(copy):
    file = copy / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(InputError, match="truncated"):
        RoutedLM.from_pretrained(copy)


def test_a_model_that_cannot_fit_stops_before_its_weights_are_read(copy, monkeypatch):
    (copy / "model.safetensors").unlink()
    monkeypatch.setattr(backend, "device_bytes", lambda: 100_000)
    with pytest.raises(InputError, match=r"Raise mesh\.model"):
        RoutedLM.from_pretrained(copy)


def fingerprint_of(name):
    return Replicas(Source(str(name)), "float32").fingerprint


@pytest.mark.parametrize("name", ["model.embed_tokens.weight", "model.layers.2.self_attn.q_proj.bias"])
def test_the_fingerprint_notices_one_changed_number(model, copy, name, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(fingerprint, "_REMEMBER_FROM_BYTES", 0)
    file = copy / "model.safetensors"
    before, status, tensors = fingerprint_of(copy), file.stat(), safetensors.numpy.load_file(file)
    assert before == fingerprint_of(copy) == fingerprint_of(model)
    tensors[name].flat[37] += np.float32(1e-3)
    # In place, with the same size and time of modification.
    file.write_bytes(safetensors.numpy.save(tensors, {"format": "pt"}))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert fingerprint_of(copy) != before


@pytest.mark.parametrize(
    ("change", "matters"),
    [
        ({"rms_norm_eps": 1e-3}, True),
        ({"rope_parameters": ..., "rope_theta": 10000.0}, True),
        ({"rope_parameters": ..., "rope_theta": 500000.0, "transformers_version": "4.56.0"}, False),
    ],
)
def test_the_fingerprint_covers_the_computation(model, copy, change, matters):
    tiny.edit_config(copy, **change)
    assert (fingerprint_of(copy) != fingerprint_of(model)) == matters


def test_a_single_file_goes_before_old_shards(model, tmp_path):
    tiny.save_model(tmp_path, seed=1, shard="200KB")
    old = fingerprint_of(tmp_path)
    shutil.copy(pathlib.Path(model, "model.safetensors"), tmp_path)
    assert fingerprint_of(tmp_path) == fingerprint_of(model) != old
    tiny.edit_config(tmp_path, transformers_weights="model.safetensors.index.json")
    assert fingerprint_of(tmp_path) == old


def test_a_tied_model_may_store_only_its_head(folders, tmp_path):
    file = shutil.copytree(folders("qwen2"), tmp_path / "model") / "model.safetensors"
    tensors = safetensors.numpy.load_file(file)
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    safetensors.numpy.save_file(tensors, file)
    assert fingerprint_of(file.parent) == fingerprint_of(folders("qwen2"))
    table = RoutedLM.from_pretrained(file.parent, dtype="float32").model.vocabulary.table
    np.testing.assert_array_equal(table.weight.get_value(), tensors["lm_head.weight"])


def test_an_adapter_is_not_silently_left_out(copy):
    (copy / "adapter_config.json").write_text("{}")
    with pytest.raises(InputError, match="adapter_config"):
        RoutedLM.from_pretrained(copy)


@pytest.mark.parametrize("shard", ["1GB", "200KB"])
def test_offline_with_what_transformers_cached(model, tmp_path, monkeypatch, shard):
    repository, commit = tmp_path / "models--someone--model", "a" * 40
    tiny.save_model(repository / "snapshots" / commit, shard=shard)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))

    def lacks_the_licence(*_, **__):
        raise huggingface_hub.errors.LocalEntryNotFoundError("the snapshot is incomplete")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", lacks_the_licence)
    assert fingerprint_of("someone/model") == fingerprint_of(model)
    assert Source("someone/model").pinned() == {"name": "someone/model", "revision": commit}


def test_unloading_frees_the_weights_at_once(model):
    replicas = Replicas(Source(model), "float32")
    engine = weakref.ref(replicas.engines[0])
    gc.disable()
    try:
        replicas.unload()
        assert engine() is None
    finally:
        gc.enable()


def test_hub_failures_are_plain(monkeypatch):
    class Gated(huggingface_hub.errors.GatedRepoError):
        def __init__(self):
            pass

    for error, message in ((Gated(), "gated.*HF_TOKEN"), (OSError("offline"), "did not supply it: offline")):

        def fail(*_, error=error, **__):
            raise error

        monkeypatch.setattr(huggingface_hub, "snapshot_download", fail)
        with pytest.raises(InputError, match=message):
            RoutedLM.from_pretrained("someone/model")
