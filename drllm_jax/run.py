"""What a run's stages share: its questions, its model, and the digests that say whether stored work applies."""

import dataclasses
import functools
from typing import Any

from ml_collections import ConfigDict

from drllm_jax import config as configuration
from drllm_jax import routes
from drllm_jax.errors import InputError
from drllm_jax.evaluate.candidates import Candidates
from drllm_jax.evaluate.shipped import Selection
from drllm_jax.inference.replicas import Replicas
from drllm_jax.model.source import Source
from drllm_jax.search import driver
from drllm_jax.search.labels import Findings
from drllm_jax.search.store import Store, describe, is_leader
from drllm_jax.storage import Folder, digest
from drllm_jax.tasks import registry
from drllm_jax.tasks.prompts import Question
from drllm_jax.tasks.task import SPLITS


def say(text: str) -> None:
    if is_leader():
        print(text, flush=True)


def open_model(config: ConfigDict) -> Replicas:
    source = Source(config.model.name, config.model.revision)
    return Replicas(source, config.model.dtype, config.mesh.data, config.mesh.model)


class Run:
    """Creating one finds every fault in the input that can be found without loading weights."""

    def __init__(self, config: ConfigDict, workdir: str):
        configuration.validate(config)
        self.config, self.workdir = config, Folder(workdir)
        self.replicas = replicas = open_model(config)
        replicas.require_devices()
        if config.export.route and not any(routes.parse(config.export.route, replicas.spec.num_layers)):
            raise InputError("export.route must run at least one layer")
        if (config.routing.budget or 1) * replicas.spec.num_layers < 1:
            raise InputError(f"routing.budget leaves less than one of the model's {replicas.spec.num_layers} layers")
        self.tasks = registry.load(config.data, config.prompt, replicas.tokenizer.has_chat_template)
        limit = min(config.prompt.max_tokens, replicas.spec.context)
        self.train, self.validation, self.test = (
            registry.questions(self.tasks, split, replicas.tokenizer, limit) for split in SPLITS
        )
        self.model = replicas.source.pinned() | {
            "fingerprint": replicas.fingerprint,
            "dtype": replicas.dtype.name,
        }
        self.search_settings = driver.relevant_settings(config.search, config.seed)
        self.search_identity = {
            "model": replicas.fingerprint,
            "dtype": replicas.dtype.name,
            "questions": _digest(self.train),
            "search": self.search_settings,
        }
        sections = [config[name].to_dict() for name in ("train", "routing")]
        self.training_identity = digest(self.search_identity, sections, config.seed, _digest(self.validation))

    def store(self, name: str) -> Store:
        return Store(self.workdir / name, self.replicas, self.config.search.chunk_size)

    @property
    def prompts(self) -> dict[str, dict[str, Any]]:
        return {
            task.name: dataclasses.asdict(task.style)
            | {"grader": type(task.style.grader).__name__ if task.style.grader else None}
            for task in self.tasks
        }

    @functools.cached_property
    def candidates(self) -> Candidates:
        if not self.workdir.exists("search/labels.jsonl"):
            raise InputError(f"{self.workdir} holds no finished search; run the search stage first")
        findings = Findings.gather(self.train, lambda: self.workdir.read_lines("search/labels.jsonl"))
        return Candidates(self.store("routers"), findings, digest(self.search_identity))

    def selection(self) -> Selection:
        selection = Selection.find(self.workdir)
        if selection is None or selection.settings != self.training_identity:
            raise InputError(f"{self.workdir} holds no routers trained with these settings; run the train stage first")
        return selection


def _digest(questions: list[Question]) -> str:
    return digest([describe(question) for question in questions])
