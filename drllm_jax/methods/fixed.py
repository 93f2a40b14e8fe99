"""One route for every prompt."""

import numpy as np

from drllm_jax.routing.routers import Routers
from drllm_jax.search.labels import Findings


def fit(findings: Findings, rows: np.ndarray, width: int) -> Routers:
    """The edited route with the best mean gain on the questions that `rows` marks."""
    best = max(findings.well_tried, key=findings.mean_gains(rows).__getitem__, default=0)
    return Routers.fixed(findings.searched_routes[best], width)
