"""Shared-prefix prefill and cached decoding: fast ways to compute what `model.transformer` defines."""
