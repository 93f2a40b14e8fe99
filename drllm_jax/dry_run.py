"""What a run would do and need. Of the model it reads only `config.json`, and the tokeniser if there is one."""

from ml_collections import ConfigDict

from drllm_jax import config as configuration
from drllm_jax.engine.replicas import Replicas
from drllm_jax.errors import InputError
from drllm_jax.runs import preview
from drllm_jax.runs.forecast import Workload
from drllm_jax.runs.run import open_model
from drllm_jax.store.hosts import say
from drllm_jax.tasks import prompts, registry
from drllm_jax.tasks.task import SPLITS

# Assumed where the questions, or their tokens, cannot be counted.
_QUESTIONS, _PROMPT_TOKENS, _REPLY_TOKENS = 1000, 100, 10


def report(config: ConfigDict) -> None:
    configuration.validate(config)
    replicas = open_model(config)
    workload = _assumed(config) if registry.needs_hub(config.data) else _counted(config, replicas)
    say(preview.ahead(config, replicas, workload))
    replicas.layout.require_fit()


def _assumed(config: ConfigDict) -> Workload:
    """Counting would download the data."""
    tasks = len(registry.names(config.data.tasks))
    train, validation, test = (config.data[f"max_{split}"] * tasks or _QUESTIONS for split in SPLITS)
    assumed = f"{train} train, {validation} validation and {test} test, of {_PROMPT_TOKENS} tokens"
    say(preview.entry("Questions", f"on the hub, and not counted. What follows is for {assumed}.") + "\n")
    return Workload(train, validation, test, _PROMPT_TOKENS, _REPLY_TOKENS, _REPLY_TOKENS)


def _counted(config: ConfigDict, replicas: Replicas) -> Workload:
    try:
        tokenizer = replicas.tokenizer
    except InputError as error:
        say(
            preview.entry("Tokeniser", f"{error}. What follows is for plain prompts of {_PROMPT_TOKENS} tokens.") + "\n"
        )
        tokenizer = None
    tasks = registry.load(config.data, config.prompt, bool(tokenizer and tokenizer.is_chat_model))
    train, validation, test = (sum(len(task.splits[split]) for task in tasks) for split in SPLITS)
    for task in tasks:
        example = task.splits["train"][0]
        prompt = prompts.render(example, task.style, tokenizer) if tokenizer else prompts.plain(example, task.style)
        say(preview.about_task(task, example, prompt) + "\n")
    if tokenizer is None:
        return Workload(train, validation, test, _PROMPT_TOKENS, _REPLY_TOKENS, _REPLY_TOKENS)
    # All splits are tokenised, so that a question that is too long is refused now.
    limit = min(config.prompt.max_tokens, replicas.spec.context)
    asked, *_ = [registry.questions(tasks, split, tokenizer, limit) for split in SPLITS]
    return Workload.of(asked, train, validation, test)
