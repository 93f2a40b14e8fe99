"""Defaults and validation. docs/configuration.md explains every field."""

import difflib
import importlib.machinery
import importlib.util
import math
import pathlib
import sys
import types
from typing import Any

from ml_collections import ConfigDict, config_dict

from drllm_jax.errors import InputError
from drllm_jax.tasks import choices, custom, registry

METHODS = ("gates", "paper", "value", "fixed")
BASELINES = ("lora", "mindskip", "flexidepth")
# The shares of the layers on the accuracy-against-cost curve.
_CURVE = (0.9, 0.75, 0.625, 0.5)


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
                "labels": "",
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
                "shots": 0,
            },
            "gates": {
                "batch_size": 16,
                "epochs": 2.0,
                "min_steps": 60,
                "max_steps": 400,
                "learning_rate": 0.005,
                "channel_rate": 0.015,
                "repair_steps": 16,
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
            "routing": {
                "methods": "gates",
                "ship": "auto",
                "budget": config_dict.placeholder(float),
                "tolerance": config_dict.placeholder(float),
                "knob": -0.5,
            },
            "eval": {"baselines": "", "budgets": config_dict.placeholder(tuple), "budget_questions": 500},
            "export": {"format": "routed", "route": ""},
        }
    )


_CHOICES = {
    "model.dtype": ("auto", "bfloat16", "float32"),
    "data.answer_kind": ("auto", *choices.ANSWER_KINDS),
    "prompt.chat": ("auto", "on", "off"),
    "search.method": ("focused", "sweep", "mcts"),
    "routing.ship": ("auto", *METHODS),
    "export.format": ("routed", "routers", "unrolled"),
}
_POSITIVE = (
    *(
        "prompt.max_tokens",
        "search.edits",
        "search.simulations",
        "search.chunk_size",
        "eval.budget_questions",
    ),
    *("train.windows", "train.hidden", "train.depth", "train.batch_size", "train.epochs"),
    *("gates.batch_size", "gates.min_steps", "gates.max_steps", "gates.repair_steps"),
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
    "routing.tolerance": (0, 100),
    "routing.knob": (-1, 1),
    "gates.learning_rate": (0, 1),
    "gates.channel_rate": (0, 1),
    "eval.budgets": (0.1, 1),
}


def methods(config: ConfigDict) -> tuple[str, ...]:
    """Those that `routing.methods` lists, and those that the run's other settings need."""
    wanted = {*_listed(config.routing.methods, "routing.methods", METHODS), config.routing.ship}
    if len(shares(config)) > 1:
        wanted.add("gates")
    if config.export.format == "unrolled" and not config.export.route:
        wanted -= {"paper", "value"}  # their route depends on the prompt, which a stock model cannot hold
    return tuple(name for name in METHODS if name in wanted)


def needs_search(config: ConfigDict) -> bool:
    return bool(set(methods(config)) - {"gates"})


def baselines(config: ConfigDict) -> list[str]:
    """Those that `eval.baselines` lists. Under a budget, LoRA is also trained after ShortGPT's pruning."""
    wanted = _listed(config.eval.baselines, "eval.baselines", BASELINES)
    if "lora" in wanted and (config.routing.budget or 1) < 1:
        wanted.insert(wanted.index("lora") + 1, "shortgpt_lora")
    return wanted


def shares(config: ConfigDict) -> tuple[float, ...]:
    """The shares of the layers that gates are trained for, largest first."""
    budget, curve = config.routing.budget, config.eval.budgets
    if curve is None or (not curve and config.routing.tolerance is not None):
        curve = () if budget is None and config.routing.tolerance is None else _CURVE
    return tuple(sorted({1.0, budget or 1.0, *curve}, reverse=True))


def depths(config: ConfigDict, layers: int) -> list[int]:
    """`shares` as numbers of layers."""
    return sorted({depth_within(share, layers) for share in shares(config)} - {0}, reverse=True)


def depth_within(share: float, layers: int) -> int:
    return math.floor(share * layers + 1e-9)


def _listed(text: str, field: str, known: tuple[str, ...]) -> list[str]:
    names = list(dict.fromkeys(name.strip().lower() for name in text.split(",") if name.strip()))
    if unknown := [name for name in names if name not in known]:
        raise InputError(f"{field} may list {', '.join(known)}, not {unknown[0]!r}")
    return names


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
        for number in (value or ()) if name == "eval.budgets" else [value] if isinstance(value, int | float) else []:
            if not (isinstance(number, int | float) and low <= number <= high and math.isfinite(number)):
                bounds = f"at least {low}" if high == math.inf else f"between {low} and {high}"
                raise InputError(f"{name} must be {bounds}, not {value}")
    _validate_prompt(config)
    _validate_routing(config)
    baselines(config)


def _validate_routing(config: ConfigDict) -> None:
    routing, export = config.routing, config.export
    if routing.knob != default().routing.knob and routing.ship != "paper":
        raise InputError("routing.knob steers the paper's routers; set routing.ship=paper with it")
    limits = [name for name in ("budget", "tolerance") if routing[name] is not None]
    if len(limits) > 1:
        raise InputError("set routing.budget or routing.tolerance, not both")
    if limits and routing.ship != "auto":
        raise InputError(f"routing.{limits[0]} chooses among candidates, so it needs routing.ship=auto")
    if export.format == "unrolled" and not export.route and routing.ship in ("paper", "value"):
        raise InputError(f"routing.ship={routing.ship} routes each prompt, which export.format=unrolled cannot hold")
    if not methods(config):
        known = ("gates", "fixed") if export.format == "unrolled" else METHODS
        raise InputError(f"routing.methods must list some of {', '.join(known)}")


def _validate_prompt(config: ConfigDict) -> None:
    prompt, tasks = config.prompt, registry.names(config.data.tasks)
    if prompt.grader not in custom.GRADERS and ":" not in prompt.grader:
        raise InputError(
            f"prompt.grader must be one of {', '.join(custom.GRADERS)} or module:function, not {prompt.grader!r}"
        )
    if prompt.template and "{question}" not in prompt.template:
        raise InputError("prompt.template must contain {question}")
    if not all(isinstance(string, str) and string for string in prompt.stop or ()):
        raise InputError(f"prompt.stop must hold strings, none empty, not {prompt.stop}")
    if custom.NAME not in tasks:
        if config.data.train or config.data.validation or config.data.test or config.data.labels:
            raise InputError("data.train, data.validation, data.test and data.labels need --config=custom")
        if prompt.grader not in ("auto", "letter", "likelihood"):
            raise InputError(f"prompt.grader={prompt.grader} is for your own data; built-in tasks have theirs")
    wording = (prompt.template, prompt.system, prompt.stop, prompt.max_new_tokens, prompt.chat == "on", prompt.shots)
    if tasks == ["arithmetic"] and any(wording):
        raise InputError("the arithmetic task's prompt is fixed; to change it, use --config=custom")


def load(name: str) -> ConfigDict:
    """A `--config` value: `FILE[:ARGUMENT]`, or a shipped config's `NAME[:ARGUMENT]`."""
    file, *arguments = name.split(":", 1)
    loader = importlib.machinery.SourceFileLoader("drllm_config", _locate(file))
    module = sys.modules[loader.name] = types.ModuleType(loader.name)
    module.__file__ = loader.path
    loader.exec_module(module)
    settings = module.get_config(*arguments) if hasattr(module, "get_config") else None
    if not isinstance(settings, ConfigDict):
        raise InputError("a config file must define get_config(), which returns a ConfigDict")
    return settings.lock()


def _locate(file: str) -> str:
    if pathlib.Path(file).is_file():
        return file
    # In a checkout that is not installed, the configs lie beside the package.
    found = importlib.util.find_spec("drllm_jax.configs")
    shipped = (
        pathlib.Path(found.origin).parent if found and found.origin else pathlib.Path(__file__).parents[1] / "configs"
    )
    known = sorted(path.stem for path in shipped.glob("[!_]*.py"))
    if file not in known:
        raise InputError(f"there is no config file {file}; the shipped configs are {', '.join(known)}")
    return f"{shipped / file}.py"
