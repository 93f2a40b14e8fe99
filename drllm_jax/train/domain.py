"""The fallback: prompts whose features lie far outside the training range run dense."""

import dataclasses

import numpy as np

from drllm_jax.model.router import Domain, Policy

_QUANTILE, _SLACK = 0.995, 1.25


def standardise(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Mean and scale by column. The floor is for constants, such as a template's last token at layer 0."""
    spread = x.std(0)
    return x.mean(0), spread + 0.05 * spread.mean() + 1e-3 * np.abs(x).mean() + 1e-12


def measure(summaries: np.ndarray) -> Domain:
    """From the training prompts' summaries, [layers, questions, 2 * width], along the dense route."""
    layers = []
    for layer in summaries:
        # The limit comes from other prompts than the mean and scale, as the prompts that it judges will.
        mean, scale = standardise(layer[::2])
        others = layer[1::2] if len(layer) > 1 else layer
        distances = np.mean(((others - mean) / scale) ** 2, axis=1)
        layers.append((mean, scale, [_SLACK * np.quantile(distances, _QUANTILE)]))
    return Domain(*(np.array(part, np.float32) for part in zip(*layers, strict=True)))


def guard(policy: Policy, domain: Domain) -> Policy:
    """Tests prompts at the embeddings, where another template shows most, and before each possible edit."""
    tested = np.array([layer == 0 or policy.can_edit(layer) for layer in range(policy.num_layers)])
    limit = np.where(tested[:, None], domain.limit, np.inf).astype(np.float32)
    return dataclasses.replace(policy, domain=domain._replace(limit=limit))
