"""Questions and rollouts that no model has seen."""

from drllm_jax.engine.rollouts import Rollout
from drllm_jax.tasks.graders import Verdict
from drllm_jax.tasks.prompts import Question
from drllm_jax.tasks.task import Example, Style

DENSE = (1, 1, 1, 1)
LABELS = Style("{question}", None, labels=("no", "yes"))
TEXT = Style("{question}", None, perplexity=True)


def labelled(golds, style=LABELS, task="custom"):
    tokens = tuple((2 + index, 1) for index in range(len(style.labels)))
    return [
        Question(task, Example(str(row), f"text {row}", style.labels[gold]), style, "", (0, 9 + row), tokens, gold)
        for row, gold in enumerate(golds)
    ]


def passages(lengths):
    return [
        Question("custom", Example(str(row), "", f"text {row}"), TEXT, "", (0,), ((5,) * length,))
        for row, length in enumerate(lengths)
    ]


def rollouts(correct, route=DENSE):
    return [Rollout(route, Verdict.CORRECT if one else Verdict.WRONG) for one in correct]


def scored(logprobs, route=DENSE):
    return [Rollout(route, Verdict.CORRECT, float(logprob)) for logprob in logprobs]
