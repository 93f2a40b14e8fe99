"""Shared-prefix prefill, scoring, generation and graded rollouts."""
