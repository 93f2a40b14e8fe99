"""Dr.LLM in JAX: routes and gates for a frozen language model."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from drllm_jax.lm import RoutedLM

__all__ = ["RoutedLM"]
__version__ = "0.2.0"


def __getattr__(name: str) -> Any:
    # Imported on demand: the maths grader's worker process must start without JAX.
    if name == "RoutedLM":
        from drllm_jax.lm import RoutedLM

        return RoutedLM
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
