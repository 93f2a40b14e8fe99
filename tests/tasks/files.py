"""Writing users' files, and loading them as a run does."""

import csv
import io
import json

from drllm_jax import config as configuration
from drllm_jax.tasks import registry


def save(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def table(rows, header, **options):
    csv.writer(text := io.StringIO(), **{"lineterminator": "\n"} | options).writerows([header, *rows])
    return text.getvalue()


def config(train, **fields):
    result = configuration.default()
    result.update_from_flattened_dict(
        {"data.tasks": "custom", "data.train": str(train)} | {k.replace("__", "."): v for k, v in fields.items()}
    )
    return result


def load(train, chat=False, **fields):
    settings = config(train, **fields)
    return registry.load(settings.data, settings.prompt, chat)[0]


def everything(task):
    return sorted((e for part in task.splits.values() for e in part), key=lambda example: example.question)
