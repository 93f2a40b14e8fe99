"""An export's model card."""

import html
import json
import pathlib
from typing import Any

from drllm_jax import routes
from drllm_jax.evaluate import metrics
from drllm_jax.evaluate.shipped import Selection
from drllm_jax.routes import Route

_LOADING = {
    "routed": "from transformers import AutoModelForCausalLM\n"
    "model = AutoModelForCausalLM.from_pretrained(FOLDER, trust_remote_code=True)",
    "routers": "from drllm_jax import RoutedLM\nlm = RoutedLM.from_pretrained(FOLDER)  # fetches the base model",
    "unrolled": "from transformers import AutoModelForCausalLM\nmodel = AutoModelForCausalLM.from_pretrained(FOLDER)",
}


def write(selection: Selection, summary: dict[str, Any] | None, kind: str, route: Route | None) -> str:
    """`route` is that of an unrolled export."""
    on_hub, name = bool(selection.model["revision"]), selection.model["name"]
    name = name if on_hub else pathlib.Path(name).name
    metadata = ["library_name: transformers", "tags: [drllm]", *[f"base_model: {json.dumps(name)}"] * on_hub]
    about = selection.reason
    if route is not None:
        about = (
            f"A stock model with the route `{routes.to_digits(route)}` ({routes.describe(route)}) built in. It has "
            "no routers and no fallback. The results below are those of the run that it came from."
        )
    results = "The run was not evaluated."
    if summary:
        table = metrics.table(metrics.HEADERS, metrics.rows(summary["pooled"]))
        results = f"{summary['verdict']}\n\n{table}\n\n\\{metrics.CEILING_NOTE}"
    prompts = json.dumps(selection.prompts, indent=1, ensure_ascii=False)
    sections = [
        "---\n" + "\n".join(metadata) + "\n---",
        f"# {html.escape(name)} with Dr.LLM layer routing",
        f"Made with drllm_jax, after Heakl et al. (arXiv 2510.12773). The base model's licence applies. {about}",
        f"## Use\n\n{_code(_LOADING[kind])}",
        f"## Results\n\n{results}",
        f"## Prompts\n\nThe run asked its questions like this:\n\n{_code(prompts)}",
    ]
    return "\n\n".join(sections) + "\n"


def _code(text: str) -> str:
    """Indented, which unlike a fence no text can break out of."""
    return "\n".join(f"    {line}" for line in text.splitlines())
