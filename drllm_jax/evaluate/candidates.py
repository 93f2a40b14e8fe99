"""The policies that a run can ship, each fitted once on what the search found."""

import dataclasses
import functools
import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import safetensors.numpy

from drllm_jax import routes
from drllm_jax.model.router import Domain, Policy
from drllm_jax.routes import Route
from drllm_jax.search.labels import Findings
from drllm_jax.search.store import Store, is_leader
from drllm_jax.storage import digest, json_line
from drllm_jax.train import domain, features, paper, value
from drllm_jax.train.checkpoints import Fitted

_FOLDS = 10
# The share of the paper's labels that is kept back to measure F1.
_VALIDATION_SHARE = 0.1


class Candidates:
    """Every host calls the same methods in the same order: all pool features, and process 0 fits."""

    def __init__(self, store: Store, findings: Findings, search: str):
        """`store` lies in `routers/`, and `search` is a digest of what `findings` came from."""
        self.store, self.findings, self._search = store, findings, search
        self.dense = findings.menu[0]
        self.width = store.replicas.spec.width

    def _checkpoint(self, name: str, make: Callable[[], Fitted]) -> Fitted:
        folder = self.store.folder
        if is_leader() and not folder.exists(f"{name}.json"):
            make().save(folder, name)
        folder.wait_for(f"{name}.json")
        return Fitted.load(folder, name)

    def agreed(self, inputs: Any, make: Callable[[], Any]) -> Any:
        """Process 0's JSON result, so that hosts whose arithmetic differs still take the same steps."""
        name = f"trials/{digest(self._search, inputs)}.json"
        return json.loads(self.store.once(name, lambda: json_line(make())))

    def agreed_policy(self, inputs: Any, make: Callable[[], Policy]) -> Policy:
        name, made = f"trials/{digest(self._search, inputs)}.safetensors", functools.cache(make)
        settings = self.agreed(inputs, lambda: made().settings())
        arrays = self.store.once(name, lambda: safetensors.numpy.save(made().arrays()))
        return Policy.restore(safetensors.numpy.load(arrays), settings)

    @functools.cached_property
    def summaries(self) -> np.ndarray:
        return features.load(self.store, dict.fromkeys(self.findings.questions, self.dense), windows=None)

    @functools.cached_property
    def value_model(self) -> value.ValueModel:
        return value.ValueModel(self.findings, self.summaries)

    @functools.cached_property
    def domain(self) -> Domain:
        summaries, name = self.summaries, f"trials/{digest(self._search, 'domain')}.safetensors"
        arrays = self.store.once(name, lambda: safetensors.numpy.save(domain.measure(summaries)._asdict()))
        return Domain(**safetensors.numpy.load(arrays))

    def value(self) -> Policy:
        return self.agreed_policy(["value", value.VERSION], self.value_model.policy)

    def fixed_route(self, rows: np.ndarray | slice = slice(None)) -> Route:
        """The edited route with the best mean gain."""
        return self.findings.menu[max(self.findings.well_tried, key=self.findings.mean_gains(rows).__getitem__)]

    def mildest_skips(self, count: int) -> list[int]:
        """Layers whose skipping alone costs least. They stand apart where possible: neighbours cost more."""
        gains, tried = self.findings.mean_gains(), set(self.findings.well_tried)
        columns = {
            layer: self.findings.menu.index(routes.edited(self.dense, [layer], routes.SKIP))
            for layer in range(len(self.dense))
        }
        ranked = sorted(columns, key=lambda layer: (columns[layer] not in tried, -gains[columns[layer]]))
        chosen: list[int] = []
        for _ in range(count):
            free = [layer for layer in ranked if layer not in chosen]
            apart = [layer for layer in free[:3] if {layer - 1, layer + 1}.isdisjoint(chosen)]
            chosen.append((apart or free)[0])
        return chosen

    def out_of_fold(self) -> dict[str, list[Route]]:
        """Each searched question's route under the candidates that are cheap to fit again."""
        folds = np.arange(len(self.findings.questions)) % _FOLDS
        model = self.value_model
        fixed = [self.fixed_route(folds != fold) for fold in range(_FOLDS)]
        chosen = self.agreed(["out of fold", value.VERSION], lambda: model.out_of_fold_routes(folds))
        return {"value": [tuple(route) for route in chosen], "fixed": [fixed[fold] for fold in folds]}

    def paper(self, recipe: paper.Recipe, caps: Mapping[str, int], *, fix_share: float, seed: int) -> Fitted:
        findings = self.findings
        rows = findings.sample_labels(caps, fix_share=fix_share, seed=seed)
        name = f"trained-{digest(self._search, dataclasses.asdict(recipe), rows.tolist(), seed)}"
        if not len(rows):
            return self._checkpoint(name, lambda: Fitted(Policy.fixed(self.dense, self.width), {"labels": 0}))
        labels = {findings.questions[row]: findings.labels[row] or self.dense for row in rows}
        windows = features.load(self.store, labels, windows=recipe.windows, embeddings_only=recipe.embeddings_only)
        lengths = np.array([len(question.prompt) for question in labels])
        data = paper.Labelled(windows, lengths, np.array(list(labels.values()), np.int32))
        validation, train = np.split(np.arange(len(rows)), [round(len(rows) * _VALIDATION_SHARE)])
        progress = self.store.folder / f"{name}-progress"

        def fit() -> Fitted:
            fitted = paper.fit(data, train, validation, recipe, seed=seed, progress=progress)
            return Fitted(fitted.policy, fitted.notes | {"fix_share": float(1 - findings.correct[rows, 0].mean())})

        fitted = self._checkpoint(name, fit)
        if is_leader():
            progress.remove()
        return fitted
