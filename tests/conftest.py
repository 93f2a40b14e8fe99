import functools
import os
import pathlib

import hypothesis
import pytest

# Before JAX starts, and inherited by subprocesses: no accelerator is probed, and compilations are shared.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_COMPILATION_CACHE_DIR"] = str(pathlib.Path(__file__).parents[1] / ".pytest_cache" / "jax")
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
os.environ["OMP_NUM_THREADS"] = "1"

from drllm_jax import RoutedLM, pipeline
from tests import planted, tiny

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    return functools.cache(lambda family: tiny.save_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def model(folders):
    return folders("llama")


@pytest.fixture(scope="session")
def lm(model):
    return RoutedLM.from_pretrained(model, dtype="float32")


@pytest.fixture(scope="session")
def data(lm, tmp_path_factory):
    return planted.save(tmp_path_factory.mktemp("data") / "planted.jsonl", planted.rows(lm, 400))


@pytest.fixture(scope="session")
def finished(model, data, tmp_path_factory):
    """An undisturbed run on the planted task. Copy it before changing it."""
    workdir = tmp_path_factory.mktemp("finished")
    pipeline.execute(planted.config(model, data), str(workdir))
    return workdir
