import functools
import os
import pathlib

import hypothesis
import pytest

# Before JAX starts, and inherited by subprocesses: no accelerator is probed, and compilations are shared.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_COMPILATION_CACHE_DIR"] = str(pathlib.Path(__file__).parents[1] / ".pytest_cache" / "jax")
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # small models spend their time compiling
os.environ["OMP_NUM_THREADS"] = "1"

from drllm_jax.engine.replicas import Replicas
from drllm_jax.model.source import Source
from tests import tiny

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    return functools.cache(lambda family: tiny.save_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def model(folders):
    return folders("llama")


@pytest.fixture(scope="session")
def engines(folders):
    """Each family's float32 engine."""
    return functools.cache(lambda family: Replicas(Source(folders(family)), "float32").engines[0])


@pytest.fixture(scope="session")
def engine(engines):
    return engines("llama")


@pytest.fixture(scope="session")
def stocks(folders):
    """Each family's transformers model."""
    return functools.cache(lambda family: tiny.stock(folders(family)))


# These import what they need, so that a test of one package does not load all the others.


@pytest.fixture(scope="session")
def lm(model):
    from drllm_jax import RoutedLM

    return RoutedLM.from_pretrained(model, dtype="float32")


@pytest.fixture(scope="session")
def data(lm, tmp_path_factory):
    from tests import planted

    return planted.save(tmp_path_factory.mktemp("data") / "planted.jsonl", planted.rows(lm, 400))


@pytest.fixture(scope="session")
def finished(model, data, tmp_path_factory):
    """An undisturbed run on the planted task. Copy it before changing it."""
    from drllm_jax import pipeline
    from tests import planted

    workdir = tmp_path_factory.mktemp("finished")
    pipeline.execute(planted.config(model, data), str(workdir))
    return workdir
