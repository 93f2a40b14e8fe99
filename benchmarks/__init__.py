"""drllm_jax beside PyTorch. docs/performance.md gives the commands and the method."""

import os

# Before JAX starts: it shares a GPU with PyTorch.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.5")
