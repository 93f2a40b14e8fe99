import dataclasses
import json

import pytest

from drllm_jax.engine.replicas import Replicas
from drllm_jax.errors import InputError
from drllm_jax.model.source import Source
from drllm_jax.tasks import arc, arithmetic, dart, prompts, registry
from drllm_jax.tasks.graders import Exact, Imported, Maths
from drllm_jax.tasks.task import SPLITS, Example, Style
from tests.tasks.files import load, save

PLAIN = Style("Q: {question}\nA:", Exact(), stop=("\n",), max_new_tokens=4)
MATHS = Style("{question}", Maths(final=True), stop=("\nQ:",), reasons=True)
LABELS = Style("Text: {question}\nLabel:", None, labels=("cat", "cat dog", "sun"))
TEXT = Style("{question}", None, perplexity=True)
HISTORY = (("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello"))


@pytest.fixture(scope="module")
def tokenizer(model):
    return Replicas(Source(model), "float32").tokenizer


@pytest.mark.parametrize("chat", [False, True])
def test_one_bos_and_the_same_tokens_everywhere(tokenizer, chat):
    question = prompts.ask("task", Example("a", "red", "1"), Style("{question}", Exact(), chat), tokenizer)
    assert question.prompt[0] == 0 and question.prompt.count(0) == 1
    assert tokenizer.encode(question.text) == question.prompt
    assert tokenizer.encode([{"role": "user", "content": "red"}] if chat else "red") == question.prompt


def test_braces_stay_text():
    example = Example("a", "Is {choices} in {0} or \\1?", "A", ("{question}", "no"))
    text = prompts.plain(example, Style("{x} {question}\n{choices}", None))
    assert text == "{x} Is {choices} in {0} or \\1?\nA. {question}\nB. no"


@pytest.mark.parametrize(
    ("style", "example", "target"),
    [
        (PLAIN, Example("", "q", "red"), " red\n"),
        (PLAIN, Example("", "q", ""), ""),
        (arithmetic.STYLE, Example("", "1 + 1", "2"), " 2\n"),
        (dart.style(chat=False), Example("", "q", "2"), "2}\n"),
        (arc.lettered(chat=False), Example("", "q", "B", ("x", "y")), " B\n"),
        (arc.RANKED, Example("", "q", "B", ("x", "y")), " y"),
        (MATHS, Example("", "q", "2"), ""),
        (MATHS, Example("", "q", "2", solution="So 2."), " So 2.\nQ:"),
        (LABELS, Example("", "q", "sun"), " sun\n"),
        (LABELS, Example("", "q", ""), ""),
    ],
)
def test_targets_end_as_a_reply_does(tokenizer, style, example, target):
    assert tokenizer.decode(prompts.ask("task", example, style, tokenizer).target, special=True) == target


@pytest.mark.parametrize("style", [PLAIN, LABELS, TEXT])
def test_a_chat_is_what_the_template_writes(tokenizer, style):
    style = dataclasses.replace(style, template="{question}", chat=True)
    question = prompts.ask("task", Example("", "red?", "sun", history=HISTORY), style, tokenizer)
    asked = [{"role": role, "content": text} for role, text in (*HISTORY, ("user", "red?"))]
    assert question.prompt == tokenizer.encode(asked)
    assert question.target == sum(tokenizer.chat_reply(asked, "sun"), ())


def test_labels_are_ended_and_shared(tokenizer):
    first, second = prompts.ask_all("task", [Example("", "a", "cat dog"), Example("", "b", "cat")], LABELS, tokenizer)
    assert list(map(tokenizer.decode, first.continuations)) == [" cat\n", " cat dog\n", " sun\n"]
    assert (first.gold, second.gold, first.options) == (1, 0, LABELS.labels)
    assert first.continuations is second.continuations


@pytest.mark.parametrize(("longer", "end"), [("red sun", "\n"), ("blue sun", "")])
def test_a_choice_that_another_begins_can_still_win(tokenizer, tmp_path, longer, end):
    task = load(save(tmp_path / "a.jsonl", [{"question": q, "choices": ["red", longer], "answer": "B"} for q in "abc"]))
    (question,) = registry.questions([task], "test", tokenizer, 100)
    assert list(map(tokenizer.decode, question.continuations)) == [f" red{end}", f" {longer}{end}"]


def test_a_passage_follows_its_first_token(tokenizer):
    question = prompts.ask("task", Example("", "", "red sun blue moon"), TEXT, tokenizer)
    assert len(question.prompt) == 1 and question.target == question.continuations[0]
    assert question.prompt + question.target == tokenizer.encode("red sun blue moon")


def test_text_is_cut_to_the_limit_and_a_prompt_is_refused(tokenizer, tmp_path):
    long = [f"{index}" + " red" * 50 for index in range(3)]
    text = load(save(tmp_path / "a.jsonl", [{"text": passage} for passage in long]))
    assert [question.length for question in registry.questions([text], "train", tokenizer, 20)] == [20]
    asked = load(save(tmp_path / "b.jsonl", [{"question": passage, "answer": "1"} for passage in long]))
    with pytest.raises(InputError, match="the limit is 20"):
        registry.questions([asked], "train", tokenizer, 20)


def test_shots_and_earlier_turns():
    style = dataclasses.replace(PLAIN, shots=(Example("", "one", "1"),))
    example = Example("", "two", "2", history=HISTORY)
    assert prompts.plain(example, style) == "Be brief.\n\nQ: one\nA: 1\n\nQ: Hi\nA: Hello\n\nQ: two\nA:"
    turns = prompts.messages(example, dataclasses.replace(style, chat=True))
    assert [turn["content"] for turn in turns] == ["Be brief.", "Q: one\nA:", "1", "Hi", "Hello", "Q: two\nA:"]


def test_shots_come_from_training_and_are_never_asked(tmp_path):
    rows = [{"text": f"Item {i}{mark}", "label": "aaaabc"[i % 6]} for i in range(60) for mark in ("", "?")]
    file = save(tmp_path / "a.jsonl", rows)
    before, after = load(file), load(file, prompt__shots=3)
    shots = {shot.identity for shot in after.style.shots}
    assert sorted(shot.answer for shot in after.style.shots) == ["a", "b", "c"]
    assert shots < {example.identity for example in before.splits["train"]}
    assert after.splits == {name: [e for e in before.splits[name] if e.identity not in shots] for name in SPLITS}
    with pytest.raises(InputError, match="would leave none"):
        load(file, prompt__shots=39)


@pytest.mark.parametrize("style", [PLAIN, MATHS, LABELS, TEXT, dart.style(chat=False), Style("", Imported("m:f"))])
def test_a_style_survives_json(style):
    style = dataclasses.replace(style, shots=(Example("a", "q", "A", ("x", "y"), HISTORY, ("z",)),))
    assert Style.from_json(json.loads(json.dumps(style.to_json()))) == style


@pytest.mark.parametrize("grader", [None, "Exact", "Imported", "Letter", "Maths", "Verbatim"])
def test_version_1_records_open(grader):
    record = {"template": "{question}", "grader": grader, "chat": False, "system": "", "stop": ["\n"]}
    style = Style.from_json(record | {"max_new_tokens": 2, "reply": " {answer}"})
    assert (style.kind, style.stop) == ("generated" if grader else "choices", ("\n",))
