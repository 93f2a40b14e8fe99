"""Three answers in plain words: did it help, what does it cost, and what to run next."""

import dataclasses
import shlex
from collections.abc import Mapping
from typing import Any

from drllm_jax.evaluate import names, speed, tables
from drllm_jax.evaluate.metrics import Figures

_CHEAPER = 0.98  # a smaller saving of layers is lost in the noise of any timing
_SMALL_LOSS = 3.0  # points, or percent of perplexity, unless routing.tolerance says what is small


@dataclasses.dataclass(frozen=True)
class Facts:
    shipped: str
    pooled: Mapping[str, Figures]  # each method against dense
    against: Mapping[str, Figures]  # routed against each baseline
    chance: float | None  # what guessing scores, if routed is not clearly better
    budget: float | None = None
    tolerance: float | None = None
    is_forced: bool = False  # by routing.ship

    @property
    def routed(self) -> Figures:
        return self.pooled["routed"]

    @property
    def is_cheaper(self) -> bool:
        return self.routed["layer_share"] < _CHEAPER

    @property
    def is_only_calibration(self) -> bool:
        """Dense's own biases gain, and routing does not clearly add to that."""
        if "calibrated" not in self.against or self.pooled["calibrated"]["delta"] <= 0:
            return False
        return self.against["calibrated"]["delta_ci95"][0] <= 0


def headline(facts: Facts) -> tuple[str, str]:
    """`good`, `mixed` or `bad`, and a line that says so."""
    low, high = facts.routed["delta_ci95"]
    change = _change(facts.routed)
    depth = f" with {facts.routed['layer_share']:.0%} of the layers" * facts.is_cheaper
    if facts.shipped == "dense":
        return "mixed", "No: nothing was shown to beat the dense model."
    if facts.chance is not None:
        return "bad", "No: the result is at chance."
    if low > 0:
        if facts.is_only_calibration and not facts.is_cheaper:
            return "mixed", f"Only as calibration does: {change}."
        return "good", f"Yes: {change}{depth}."
    if not facts.is_cheaper:
        return ("bad", f"No, it hurts: {change}.") if high < 0 else ("mixed", f"Not clearly: {change}.")
    if low >= -(_SMALL_LOSS if facts.tolerance is None else facts.tolerance) / 100:
        loss = "at little or no loss" if facts.tolerance is None else "within the tolerance"
        return "good", f"Yes, it is cheaper {loss}: {change}{depth}."
    return "mixed", f"It is cheaper, {'at a loss' if high < 0 else 'perhaps at a loss'}: {change}{depth}."


def finding(facts: Facts) -> str:
    dense, routed, is_text = facts.pooled["dense"], facts.routed, tables.is_text(facts.routed)
    unseen = f"{dense['n']} unseen {'passages' if is_text else 'questions'}"
    before = "perplexity " * is_text + tables.score(dense)
    if facts.shipped == "dense":
        text = f"Routing was not shown to help, so this run ships the dense model, which scores {before} on {unseen}."
    else:
        low, high = routed["delta_ci95"]
        effect = "helps" if low > 0 else "hurts" if high < 0 else "makes no clear difference"
        change = tables.change(routed) if is_text else _change(routed)
        text = (
            f"Routing {effect} on {unseen}: {before} dense, {tables.score(routed)} routed ({change}, "
            f"95% interval {tables.interval(routed)}), at {routed['layer_share']:.1%} of the layers."
        )
    if facts.chance is not None:
        text += f" That is at chance: not clearly above the {facts.chance:.1%} that guessing gets."
    if facts.is_cheaper and facts.shipped != "shortgpt":
        pruned = facts.pooled["shortgpt"]
        text += f" ShortGPT scores {tables.score(pruned)} with {pruned['layer_share']:.1%} of them."
    return text + _calibration(facts)


def _calibration(facts: Facts) -> str:
    if "calibrated" not in facts.against:
        return ""
    calibrated, beyond = facts.pooled["calibrated"], facts.against["calibrated"]
    text = f" Dense with fitted label biases scores {tables.score(calibrated)}"
    if facts.shipped == "dense":
        return f"{text}."
    if calibrated["delta"] <= 0:
        return f"{text}, so calibration alone gains nothing."
    low, high = beyond["delta_ci95"]
    side = "more than" if low > 0 else "less than" if high < 0 else "not clearly more than"
    return f"{text}, so routing gives {side} calibration: {_change(beyond)} ({tables.interval(beyond)})."


def cost(facts: Facts, timing: Mapping[str, Any], export_bytes: int | None) -> str:
    dense, routed = timing["dense"], timing.get("routed")
    item = "passage" if tables.is_text(facts.routed) else "question"
    text = f"On this run's {timing['device'].replace('cpu', 'CPU')}, a {item} takes "
    if routed:
        ratio = routed["seconds_per_question"] / dense["seconds_per_question"]
        text += (
            f"{_duration(routed)} routed and {_duration(dense)} dense ({ratio:.2f} of the time). In batches of "
            f"{timing['batch']}, routed does {_rate(routed)} a second and dense {_rate(dense)}."
        )
    else:
        text += f"{_duration(dense)}, and batches of {timing['batch']} do {_rate(dense)} a second."
    if timing["cut_replies"]:
        text += f" Replies were timed to at most {speed.NEW_TOKENS} tokens."
    return text + ("" if export_bytes is None else f" The export takes {size(export_bytes)}.")


def next_steps(facts: Facts, *, workdir: str, stock_layers: int | None) -> list[dict[str, str]]:
    """Each has `why`, and `run`: a command, a flag to add to the run's own, or nothing.

    `stock_layers` is the depth of the stock model that the run could export, and does not yet.
    """
    outcome, steps = headline(facts)[0], []
    is_limited = facts.budget is not None or facts.tolerance is not None
    if outcome != "good" and facts.budget is not None and facts.is_cheaper:
        why = "To lose less, raise routing.budget, or replace it with the loss that you accept:"
        steps.append((why, "--config.routing.tolerance=2"))
    elif outcome != "good":
        if facts.chance is not None:
            steps.append(("Read the replies in eval/predictions.jsonl: the prompt or the answers may not fit.", ""))
        if "lora" not in facts.pooled:
            why = "A small gain needs more questions to show. To see what fine-tuning would gain, run again with:"
            steps.append((why, "--config.eval.baselines=lora"))
    if facts.shipped != "dense" and outcome != "bad":
        steps.append(("Try it beside dense:", f"python -m drllm_jax.generate --workdir={shlex.quote(workdir)}"))
        if stock_layers:
            why = (
                f"A stock model of {stock_layers} layers is available, which needs no remote code. It has no "
                "fallback, so it is for this task alone. Run again with:"
            )
            steps.append((why, "--config.export.format=unrolled"))
    if not is_limited and not facts.is_forced and facts.chance is None:
        unit = "% of dense's perplexity" if tables.is_text(facts.routed) else " points of dense"
        steps.append((f"For the fewest layers within 2{unit}, run again with:", "--config.routing.tolerance=2"))
    return [{"why": why, "run": run} for why, run in steps]


def cautions(facts: Facts, results: Mapping[str, Mapping[str, Figures]], fallback_share: float) -> list[str]:
    """What the test questions show that selection could not see, or that pooling the tasks hides."""
    found = [
        f"{names.title(name)} clearly beats what ships on the test questions: {tables.score(facts.pooled[name])} "
        f"against {tables.score(facts.routed)}. More validation questions would make selection surer."
        for name in ("shortgpt", "early_exit")
        if facts.against[name]["delta_ci95"][1] < 0
    ]
    found += [
        f"{task}: routing clearly hurts this task, by {_change(methods['routed']).lstrip('+-')}."
        for task, methods in results.items()
        if len(results) > 1 and methods["routed"]["delta_ci95"][1] < 0
    ]
    if fallback_share > 0.1:
        found.append(
            f"{fallback_share:.0%} of the test prompts are unlike the training prompts, and fell back to dense."
        )
    return found


def size(count: int) -> str:
    rounded = int(float(f"{count:.3g}"))
    power = min((len(str(rounded)) - 1) // 3, 4)
    return f"{rounded / 1000**power:g} {('bytes', 'kB', 'MB', 'GB', 'TB')[power]}"


def _change(figures: Figures) -> str:
    return tables.change(figures) + (" perplexity" if tables.is_text(figures) else " points")


def _duration(figures: Figures) -> str:
    seconds = figures["seconds_per_question"]
    return f"{seconds:.2f} s" if seconds >= 0.9995 else f"{1000 * seconds:.3g} ms"


def _rate(figures: Figures) -> str:
    rate = figures["questions_per_second"]
    return f"{rate:.0f}" if rate >= 100 else f"{rate:.3g}"
