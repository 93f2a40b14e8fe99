"""Model families. Each module here holds one subclass of `Llama`, and is found without being registered."""

import importlib
import pkgutil
from collections.abc import Iterator
from typing import Any

from drllm_jax.errors import InputError
from drllm_jax.model.families.llama import Llama

# What a `config.json` says about the computation.
Spec = Llama


def known() -> dict[str, type[Spec]]:
    def descendants(family: type[Spec]) -> Iterator[type[Spec]]:
        yield family
        for child in family.__subclasses__():
            yield from descendants(child)

    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    return {family.model_type: family for family in descendants(Llama)}


def spec_of(config: dict[str, Any]) -> Spec:
    families, name = known(), config.get("model_type")
    if name not in families:
        raise InputError(f"model_type {name!r} is not supported; use one of {', '.join(sorted(families))}")
    return families[name](config)
