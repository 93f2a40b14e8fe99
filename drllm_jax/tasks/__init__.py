"""Questions, prompts and graders. Nothing here needs JAX."""
