"""Defaults and validation. docs/configuration.md explains every field."""

import difflib
import importlib.util
import math
import pathlib
from typing import Any

from ml_collections import ConfigDict, config_dict

from drllm_jax.errors import InputError
from drllm_jax.tasks import custom, registry


def default() -> ConfigDict:
    return ConfigDict(
        {
            "seed": 0,
            "model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct", "revision": "", "dtype": "auto"},
            "mesh": {"data": 0, "model": 0},
            "data": {
                "tasks": "arithmetic",
                "root": "",
                "train": "",
                "validation": "",
                "test": "",
                "columns": {"question": "question", "answer": "answer", "choices": "choices"},
                "answer_kind": "auto",
                "encoding": "utf-8-sig",
                "max_train": 0,
                "max_validation": 0,
                "max_test": 0,
            },
            "prompt": {
                "grader": "auto",
                "template": "",
                "system": "",
                "chat": "auto",
                "stop": config_dict.placeholder(tuple),
                "max_new_tokens": 0,
                "max_tokens": 4096,
            },
            "search": {
                "method": "focused",
                "screen": 128,
                "edits": 12,
                "simulations": 50,
                "exploration": 1.8,
                "length_penalty": 3.0,
                "random_child": 0.1,
                "chunk_size": 64,
            },
            "train": {
                "windows": 8,
                "hidden": 128,
                "depth": 2,
                "embeddings_only": False,
                "gamma": 2.0,
                "beta": 0.999,
                "learning_rate": 1e-3,
                "warmup_steps": 500,
                "weight_decay": 0.01,
                "batch_size": 16,
                "epochs": 25,
                "fix_share": 0.3,
                "max_labels": dict.fromkeys(registry.TASKS, 1000),
            },
            "routing": {"ship": "auto", "budget": config_dict.placeholder(float), "knob": -0.5},
            "eval": {"budgets": (0.97, 0.95, 0.9), "budget_questions": 500},
            "export": {"format": "routed", "route": ""},
        }
    )


_CHOICES = {
    "model.dtype": ("auto", "bfloat16", "float32"),
    "data.answer_kind": ("auto", *custom.ANSWER_KINDS),
    "prompt.chat": ("auto", "on", "off"),
    "search.method": ("focused", "sweep", "mcts"),
    "routing.ship": ("auto", "paper", "value", "fixed"),
    "export.format": ("routed", "routers", "unrolled"),
}
_GRADERS = ("auto", "exact", "maths", "letter", "likelihood")
_POSITIVE = (
    *(
        "prompt.max_tokens",
        "search.edits",
        "search.simulations",
        "search.chunk_size",
        "eval.budget_questions",
    ),
    *("train.windows", "train.hidden", "train.depth", "train.batch_size", "train.epochs"),
)
# Every other number lies from 0 up.
_RANGES = {
    **dict.fromkeys(_POSITIVE, (1, math.inf)),
    "search.screen": (8, math.inf),
    "search.random_child": (0, 1),
    "train.beta": (0, 0.999999),
    "train.learning_rate": (1e-9, 1),
    "train.fix_share": (0, 1),
    "routing.budget": (0.1, 1),
    "routing.knob": (-1, 1),
    "eval.budgets": (0.1, 1),
}


def flatten(section: Any, prefix: str = "") -> dict[str, Any]:
    """Every field by its dotted name."""
    fields: dict[str, Any] = {}
    for name, value in section.items():
        nested = isinstance(value, dict | ConfigDict)
        fields |= flatten(value, f"{prefix}{name}.") if nested else {prefix + name: value}
    return fields


def require_field(name: str) -> None:
    if name not in (known := flatten(default())):
        close = difflib.get_close_matches(name, known, n=1)
        raise InputError(f"there is no config field {name}" + (f"; did you mean {close[0]}?" if close else ""))


def validate(config: ConfigDict) -> None:
    fields = flatten(config)
    if missing := flatten(default()).keys() - fields.keys():
        raise InputError(f"the config lacks {min(missing)}; start it from drllm_jax.config.default()")
    for name, value in fields.items():
        require_field(name)
        if name in _CHOICES and value not in _CHOICES[name]:
            raise InputError(f"{name} must be one of {', '.join(_CHOICES[name])}, not {value!r}")
        low, high = _RANGES.get(name, (0, math.inf))
        for number in value if name == "eval.budgets" else [value] if isinstance(value, int | float) else []:
            if not (isinstance(number, int | float) and low <= number <= high and math.isfinite(number)):
                bounds = f"at least {low}" if high == math.inf else f"between {low} and {high}"
                raise InputError(f"{name} must be {bounds}, not {value}")
    _validate_prompt(config)
    routing = config.routing
    if routing.knob != default().routing.knob and routing.ship != "paper":
        raise InputError("routing.knob steers the paper's routers; set routing.ship=paper with it")
    if routing.budget is not None and routing.ship != "auto":
        raise InputError("routing.budget chooses among candidates, so it needs routing.ship=auto")


def _validate_prompt(config: ConfigDict) -> None:
    prompt, tasks = config.prompt, registry.names(config.data.tasks)
    if prompt.grader not in _GRADERS and ":" not in prompt.grader:
        raise InputError(
            f"prompt.grader must be one of {', '.join(_GRADERS)} or module:function, not {prompt.grader!r}"
        )
    if prompt.template and "{question}" not in prompt.template:
        raise InputError("prompt.template must contain {question}")
    if not all(isinstance(string, str) and string for string in prompt.stop or ()):
        raise InputError(f"prompt.stop must hold strings, none empty, not {prompt.stop}")
    if custom.NAME not in tasks:
        if config.data.train or config.data.validation or config.data.test:
            raise InputError("data.train, data.validation and data.test need --config=custom")
        if prompt.grader not in ("auto", "letter", "likelihood"):
            raise InputError(f"prompt.grader={prompt.grader} is for your own data; built-in tasks have theirs")
    wording = (prompt.template, prompt.system, prompt.stop, prompt.max_new_tokens, prompt.chat == "on")
    if tasks == ["arithmetic"] and any(wording):
        raise InputError("the arithmetic task's prompt is fixed; to change it, use --config=custom")


def locate(name: str) -> str:
    """A `--config` value as a path: `FILE[:ARGUMENT]`, or a shipped config's `NAME[:ARGUMENT]`."""
    file, colon, argument = name.partition(":")
    if pathlib.Path(file).is_file():
        return name
    # In a checkout that is not installed, the configs lie beside the package.
    found = importlib.util.find_spec("drllm_jax.configs")
    shipped = (
        pathlib.Path(found.origin).parent if found and found.origin else pathlib.Path(__file__).parents[1] / "configs"
    )
    known = sorted(path.stem for path in shipped.glob("[!_]*.py"))
    if file not in known:
        raise InputError(f"there is no config file {file}; the shipped configs are {', '.join(known)}")
    return f"{shipped / file}.py{colon}{argument}"
