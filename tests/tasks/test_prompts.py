import pytest
import tokenizers
import transformers

from drllm_jax.tasks import prompts
from drllm_jax.tasks.graders import Exact
from drllm_jax.tasks.task import Example, Style


@pytest.mark.parametrize("chat", [False, True])
def test_one_bos_and_the_same_tokens_everywhere(lm, chat):
    question = prompts.ask("task", Example("a", "red", "1"), Style("{question}", Exact(), chat), lm.tokenizer)
    assert question.prompt[0] == 0 and question.prompt.count(0) == 1
    assert lm.tokenizer.encode(question.text) == question.prompt
    assert lm.tokenizer.encode([{"role": "user", "content": "red"}] if chat else "red") == question.prompt


def test_the_date_is_pinned(lm):
    assert "Date: 26 Jul 2024\n" in lm.tokenizer.chat([{"role": "user", "content": "hi"}])


def test_braces_stay_text(lm):
    example = Example("a", "Is {choices} in {0} or \\1?", "A", ("{question}", "no"))
    text = prompts.render(example, Style("{x} {question}\n{choices}", None), lm.tokenizer)
    assert text == "{x} Is {choices} in {0} or \\1?\nA. {question}\nB. no"


def test_a_token_that_would_span_the_join(lm):
    tokenizer = lm.tokenizer
    assert len(tokenizer.encode("Answer")) == 2
    tokens = tokenizer.encode_after("Ans", "wer")
    assert tokenizer.decode(tokens) == "wer"
    assert lm.score(["Ans"], ["wer"]) == lm.score([tokenizer.encode("Ans")], [tokens]) != [0.0]


def test_sentencepiece_spaces(tmp_path):
    core = tokenizers.Tokenizer(tokenizers.models.BPE({char: index for index, char in enumerate("▁a=12\n")}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    core.decoder = tokenizers.decoders.Metaspace(prepend_scheme="first")
    transformers.PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(tmp_path)
    tokenizer = prompts.Tokenizer(tmp_path, frozenset())
    for text in (" 12", "12"):
        assert tokenizer.decode(tokenizer.encode_after("a=", text)) == text
