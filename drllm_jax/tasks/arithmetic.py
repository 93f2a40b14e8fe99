"""Generated arithmetic. Its questions and prompt are fixed, so that figures compare between runs."""

import random

from drllm_jax.tasks.graders import Verbatim
from drllm_jax.tasks.task import Example, Style

STYLE = Style("7 + 5 = 12\n{question} =", Verbatim(), stop=("\n",), max_new_tokens=8, reply=" {answer}\n")
_POOL, _TEST, _VALIDATION = 8000, 1500, 1000


def load() -> dict[str, list[Example]]:
    rng = random.Random(0)
    values: dict[str, int] = {}
    while len(values) < _POOL:
        expression, value = _draw(rng)
        values[expression] = value
    pool = list(values.items())
    rng.shuffle(pool)
    examples = [Example(f"arithmetic-{i}", text, str(value)) for i, (text, value) in enumerate(pool)]
    return {
        "test": examples[:_TEST],
        "validation": examples[_TEST : _TEST + _VALIDATION],
        "train": examples[_TEST + _VALIDATION :],
    }


def _draw(rng: random.Random) -> tuple[str, int]:
    def sum_of(count: int, low: int, high: int) -> tuple[str, int]:
        terms = [rng.randint(low, high) for _ in range(count)]
        return " + ".join(map(str, terms)), sum(terms)

    match rng.randrange(5):
        case 0:
            return sum_of(2, 10, 99)
        case 1:
            b, a = sorted((rng.randint(10, 99), rng.randint(10, 99)))
            return f"{a} - {b}", a - b
        case 2:
            a, b = rng.randint(11, 99), rng.randint(2, 9)
            return f"{a} * {b}", a * b
        case 3:
            return sum_of(2, 100, 999)
        case _:
            return sum_of(3, 2, 20)
