"""What each method is called, wherever a person reads of it."""

CEILING, BY_DIFFICULTY = "search_ceiling", "by_difficulty"
_TITLES = {
    "routed": "routed (shipped)",
    BY_DIFFICULTY: "depth by difficulty",
    "paper": "paper's routers",
    "value": "value routers",
    "fixed": "fixed route",
    "shuffled": "shuffled routes",
    "shortgpt": "ShortGPT",
    "early_exit": "early exit",
    "majority": "majority label",
    "calibrated": "calibrated dense",
    "lora": "LoRA",
    "shortgpt_lora": "ShortGPT + LoRA",
    "mindskip": "MindSkip",
    "flexidepth": "FlexiDepth",
    CEILING: "search (ceiling*)",
}
_ARTICLES = {
    BY_DIFFICULTY: "gates with depth by difficulty",
    "dense": "the dense model",
    "paper": "the paper's routers",
    "fixed": "a fixed route",
}


def rung(name: str) -> int | None:
    """How many layers a checkpoint such as `gates_22` keeps."""
    return int(name.removeprefix("gates_")) if name.startswith("gates_") else None


def title(name: str) -> str:
    """For tables and legends."""
    return f"gates on {_layers(kept)}" if (kept := rung(name)) else _TITLES.get(name, name)


def phrase(name: str) -> str:
    """For sentences."""
    return _ARTICLES.get(name, title(name))


def _layers(count: int) -> str:
    return f"{count} layer" + "s" * (count != 1)
