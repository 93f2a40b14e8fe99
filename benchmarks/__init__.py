"""drllm_jax beside PyTorch: `python -m benchmarks.run`."""
