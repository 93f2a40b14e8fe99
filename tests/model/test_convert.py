import pathlib
import shutil

import numpy as np
import pytest
import safetensors.numpy

from drllm_jax import RoutedLM
from drllm_jax.errors import InputError
from drllm_jax.model import backend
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
        ({"use_sliding_window": True, "max_window_layers": 2}, "use_sliding_window"),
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


def test_the_fingerprint_tells_a_fine_tune_apart(model, copy):
    tensors = safetensors.numpy.load_file(copy / "model.safetensors")
    tensors["model.layers.2.self_attn.q_proj.weight"] += np.float32(1e-3)
    safetensors.numpy.save_file(tensors, copy / "model.safetensors")
    assert Source(str(copy)).fingerprint() != Source(model).fingerprint()


def test_hub_failures_are_plain(monkeypatch):
    import huggingface_hub

    class Gated(huggingface_hub.errors.GatedRepoError):
        def __init__(self):
            pass

    for error, message in ((Gated(), "gated.*HF_TOKEN"), (OSError("offline"), "did not supply it: offline")):

        def fail(*_, error=error, **__):
            raise error

        monkeypatch.setattr(huggingface_hub, "snapshot_download", fail)
        with pytest.raises(InputError, match=message):
            RoutedLM.from_pretrained("someone/model")
