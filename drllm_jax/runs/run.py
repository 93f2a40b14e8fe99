"""What a run's stages share: its questions, its model, and whether what they stored still applies."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ml_collections import ConfigDict

from drllm_jax import config as configuration
from drllm_jax import methods, routes, search, statistics
from drllm_jax.engine import rollouts
from drllm_jax.engine.replicas import Replicas
from drllm_jax.errors import InputError
from drllm_jax.evaluate import selection
from drllm_jax.model.source import Source
from drllm_jax.search import driver
from drllm_jax.search.labels import Findings
from drllm_jax.storage import DamagedError, Folder, digest
from drllm_jax.store import checkpoints, hosts, keys, shipped
from drllm_jax.store.checkpoints import Fitted
from drllm_jax.store.chunks import Store
from drllm_jax.store.searches import LABELS, StoredSearch
from drllm_jax.store.shipped import Selection
from drllm_jax.tasks import registry
from drllm_jax.tasks.task import SPLITS

_MOST_TUNING_QUESTIONS = 128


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
        self.tasks = registry.load(config.data, config.prompt, replicas.tokenizer.is_chat_model)
        limit = min(config.prompt.max_tokens, replicas.spec.context)
        self.train, self.validation, self.test = (
            registry.questions(self.tasks, split, replicas.tokenizer, limit) for split in SPLITS
        )
        # Questions that stop the gates' training early are no evidence for them.
        self.tuning = self.validation[: min(len(self.validation) // 3, _MOST_TUNING_QUESTIONS)]
        self.evidence = self.validation[len(self.tuning) if "gates" in configuration.methods(config) else 0 :]
        self.search_settings = driver.relevant_settings(config.search, config.seed)
        self._findings: Findings | None = None

    def store(self, name: str) -> Store:
        return Store(self.workdir / name, self.replicas, self.config.search.chunk_size)

    @functools.cached_property
    def model(self) -> dict[str, str]:
        return shipped.model_record(self.replicas)

    @property
    def prompts(self) -> dict[str, dict[str, Any]]:
        return {task.name: task.style.to_json() for task in self.tasks}

    @property
    def test_identity(self) -> str:
        """By which a card knows that an evaluation was of these test questions."""
        return digest(list(map(keys.describe, self.test)))

    # The search.

    @functools.cached_property
    def search_identity(self) -> dict[str, Any]:
        return {
            "model": self.model["fingerprint"],
            "tokenizer": self.model["tokenizer"],
            "dtype": self.model["dtype"],
            "questions": digest(list(map(keys.posed, self.train))),
            "grader": digest(keys.graders(self.train)),
            "search": self.search_settings,
        }

    def keep_search(self, find_labels: Callable[[], Iterable[dict[str, Any]]]) -> None:
        """Stores the rows that `find_labels` gives on every host, unless the search has finished already."""
        started = StoredSearch(self.search_identity, keys.code_digest(search, rollouts))

        def is_finished() -> bool:
            stored = self._stored_search()
            if stored is None or stored.labels is None:
                started.write(self.workdir)
            elif not stored.is_whole(self.workdir):
                hosts.warn(f"{self.workdir / LABELS} is damaged; making it again")
            elif stored.code not in (None, started.code):
                hosts.say("The search's code has changed, so it runs again. To keep its labels, leave out this stage.")
            else:
                return True
            return False

        if not hosts.agree(is_finished):
            rows, self._findings = find_labels(), None
            hosts.agree(lambda: started.finish(self.workdir, rows))

    @property
    def findings(self) -> Findings | None:
        """None unless a search with this run's settings has finished."""
        if self._findings is None and (stored := self._stored_search()) and stored.labels:
            self._findings = Findings.gather(self.train, lambda: stored.rows(self.workdir))
        return self._findings

    def _stored_search(self) -> StoredSearch | None:
        stored = StoredSearch.find(self.workdir)
        return stored if stored and stored.identity == self.search_identity else None

    # The selection.

    @functools.cached_property
    def training_identity(self) -> str:
        """What the user asked for. It outlasts an upgrade, new fields and new defaults included."""
        defaults = _training_fields(configuration.default())
        chosen = {name: value for name, value in _training_fields(self.config).items() if value != defaults[name]}
        subjects = [self.search_identity[name] for name in ("model", "tokenizer", "dtype", "questions")]
        solutions = [question.example.solution for question in self.train]
        return digest(subjects, list(map(keys.posed, self.validation)), solutions, chosen)

    @property
    def training_code(self) -> str:
        """What else the train stage depends on: code, labels, and what later stages want fitted."""
        config = self.config
        stored = self._stored_search() if configuration.needs_search(config) else None
        code = [self.store("routers").key, keys.code_digest(methods, search, selection, statistics)]
        questions = list(map(keys.describe, self.train + self.validation))
        wanted = [configuration.methods(config), configuration.shares(config), config.export.format == "unrolled"]
        return digest(code, questions, stored and stored.labels, wanted, _training_fields(config))

    def selection(self) -> Selection:
        """For the stages after training, which open what any release has stored."""
        found = Selection.find(self.workdir)
        if found is None or found.settings != self.training_identity:
            raise InputError(f"{self.workdir} holds no routers trained with these settings; run the train stage first")
        return found

    def is_trained(self) -> bool:
        """Whether the train stage would only make the stored selection again."""

        def is_current() -> bool:
            found = self.previous_selection()
            is_same = found and (found.settings, found.code) == (self.training_identity, self.training_code)
            return bool(found and is_same and found.is_whole(self.workdir))

        return hosts.agree(is_current)

    def previous_selection(self) -> Selection | None:
        """Under whatever settings. A damaged one is named, and counts as none."""
        try:
            return Selection.find(self.workdir)
        except DamagedError:
            hosts.warn(f"{self.workdir / shipped.FILE} is damaged; making it again")
            return None

    def ship(self, fitted: Mapping[str, Fitted], *, shipped: str, reason: str, evidence: dict[str, Any]) -> Selection:
        """Replaces the selection. `fitted` holds `routed` and each candidate. Every host calls this."""

        def write() -> None:
            folder, previous = self.workdir / "routers", self.previous_selection()
            names = {name: f"{name}-{digest(one.policy.identity, one.notes)}" for name, one in fitted.items()}
            for name, one in fitted.items():
                if not checkpoints.is_whole(folder, names[name]):
                    one.save(folder, names[name])
            made = (self.training_identity, self.model, self.prompts, shipped, reason, evidence, names)
            Selection(*made, self.training_code).write(self.workdir)
            for name in set(previous.checkpoints.values() if previous else ()) - set(names.values()):
                checkpoints.remove(folder, name)

        hosts.agree(write)
        return self.selection()


def _training_fields(config: ConfigDict) -> dict[str, Any]:
    return configuration.flatten({name: config[name] for name in ("seed", "search", "train", "gates", "routing")})
