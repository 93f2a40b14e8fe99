"""Rows of a data set on the Hugging Face hub, or of its copy under `data.root`."""

import pathlib
from typing import Any

from drllm_jax.errors import InputError, first_line


def from_hub(name: str, subset: str | None, split: str) -> Any:
    import datasets

    try:
        return datasets.load_dataset(name, subset, split=split)
    except Exception as error:
        raise InputError(
            f"the hub did not supply the {split} split of the data set {name} ({first_line(error)}); "
            "without a network, point data.root or data.train at local files"
        ) from None


def from_root(root: str, folder: str, split: str) -> Any:
    import datasets

    path = pathlib.Path(root).expanduser() / folder / f"{split}.jsonl"
    if not path.is_file():
        raise InputError(f"data.root has no file {path}")
    datasets.disable_progress_bars()
    try:
        return datasets.Dataset.from_json(str(path))
    except Exception as error:
        raise InputError(f"cannot read {path}: {first_line(error.__cause__ or error)}") from None
