import io

import pytest
from absl import flags

from drllm_jax import RoutedLM, generate, routes
from drllm_jax.errors import InputError
from drllm_jax.tasks import prompts
from drllm_jax.tasks.task import Example
from tests import classifier


@pytest.fixture
def labelled(model, tmp_path_factory):
    return classifier.run(model, tmp_path_factory.getbasetemp())


@pytest.fixture
def command(capsys):
    def run(*arguments):
        options = flags.FlagValues()
        generate.define_flags(options)
        generate.run(options, options(["generate", *map(str, arguments)])[1:])
        return capsys.readouterr().out

    return run


def test_routed_and_dense_replies(finished, command, monkeypatch):
    lm, text = RoutedLM.from_run(finished), "red cat dog one rain snow rain"
    prompt = prompts.render(Example("", text, ""), lm.style(), lm.tokenizer)
    routed, dense = lm.generate([prompt] * 2, 4, [*lm.plans([prompt]), "1111"])
    monkeypatch.setattr("sys.stdin", io.StringIO(f"\n{text}\n"))
    output = command(f"--workdir={finished}", "--max_new_tokens=4")
    assert f"routed  {routed.text!r}\ndense   {dense.text!r}\nroute   {routes.to_digits(routed.route)}" in output
    assert output.count("prompt  ") == 1 and routed.route != dense.route
    streamed = command(f"--workdir={finished}", "--max_new_tokens=4", "--stream", text)
    assert f"routed  {routed.text}\ndense   {dense.text}\n" in streamed
    scores = dict(zip(lm.score([prompt] * 2, [" sun", " two"]), ["sun", "two"], strict=True))
    assert f"routed  {scores[max(scores)]!r}" in command(f"--workdir={finished}", "--choice=sun", "--choice=two", text)


def test_a_classifier_answers_with_a_label(labelled, command):
    workdir, texts = labelled
    labels = RoutedLM.from_run(workdir).classify(texts[:3])
    for source in (f"--workdir={workdir}", f"--model={workdir / 'export'}"):
        lines = command(source, "--dtype=float32", *texts[:3]).splitlines()
        assert [line for line in lines if line.startswith("routed")] == [f"routed  {label!r}" for label in labels]
        assert "route   1111 (every layer, with gates)" in lines


def test_a_stock_model_continues_the_text(lm, model, command):
    expected = f"prompt  'red'\nanswer  {lm.generate(['red'], 3)[0].text!r}\n\n"
    assert command(f"--model={model}", "--dtype=float32", "--max_new_tokens=3", "red") == expected


def test_bad_flags(labelled, command):
    run = f"--workdir={labelled[0]}"
    for arguments, message in (
        ((), "either --workdir"),
        ((run, "--task=arc"), "must be one of custom"),
        ((run, "--choice=red"), "no --choice"),
        ((f"--model={labelled[0] / 'export'}", "--routers=gates"), "needs --workdir"),
    ):
        with pytest.raises(InputError, match=message):
            command(*arguments, "red")
