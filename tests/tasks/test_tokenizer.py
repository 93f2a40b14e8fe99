import json
import pathlib
import random
import shutil

import pytest
import transformers

from drllm_jax.errors import InputError
from drllm_jax.tasks.tokenizer import Tokenizer
from tests import tiny, vocabularies

HELLO = [{"role": "user", "content": "red cat"}]


def opened(folder, stop=None, vocab=tiny.VOCAB):
    config = json.loads(pathlib.Path(folder, "config.json").read_text())
    return Tokenizer(pathlib.Path(folder), frozenset(stop or [config["eos_token_id"]]), vocab)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return {kind: save(tmp_path_factory.mktemp(kind)) for kind, save in vocabularies.KINDS.items()}


@pytest.fixture(params=vocabularies.KINDS)
def tokenizer(request, saved):
    return opened(saved[request.param])


def test_ids_equal_those_of_transformers(tokenizer):
    texts = vocabularies.texts(40, 8, seed=0)
    chats = [[{"role": "user", "content": text}] for text in texts]
    expected = tokenizer.hf.apply_chat_template(chats, add_generation_prompt=True, enable_thinking=False)["input_ids"]
    assert [list(tokenizer.encode(chat)) for chat in chats] == expected
    assert list(map(list, tokenizer.encode_many(list(map(tokenizer.chat, chats)), opening=False))) == expected
    assert [list(tokenizer.encode(text)) for text in texts] == tokenizer.hf(texts)["input_ids"]
    assert tokenizer.encode_many(texts, opening=True) == list(map(tokenizer.encode, texts))
    assert tokenizer.encode(tokenizer.hf.bos_token + "red").count(tokenizer.hf.bos_token_id) == 1


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "mistral"])
@pytest.mark.parametrize("declared", ["PreTrainedTokenizerFast", "LlamaTokenizerFast", None])
def test_the_class_is_the_one_that_transformers_picks(model_type, declared, tmp_path):
    tiny.save_tokenizer(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": declared} if declared else {}))
    ours, theirs = opened(tmp_path, stop=[1]), transformers.AutoTokenizer.from_pretrained(tmp_path)
    text = "Question: 123 red Cat's\nAnswer: 12"
    assert type(ours.hf) is type(theirs) and ours.hf.encode(text) == theirs.encode(text) == list(ours.encode(text))


def test_a_continuation_keeps_its_text(tokenizer):
    for context, text in zip(vocabularies.texts(60, 4, seed=1), vocabularies.texts(60, 3, seed=2), strict=True):
        assert tokenizer.decode(tokenizer.encode_after(context, text)) == text


def test_a_reply_is_written_as_the_template_writes_it(saved):
    llama = opened(saved["sentence_piece"])
    reply, closing = llama.chat_reply(HELLO, "Lima")
    assert llama.hf.convert_ids_to_tokens(list(reply)) == ["▁Lima"]
    whole = llama.hf.apply_chat_template([*HELLO, {"role": "assistant", "content": "Lima"}])["input_ids"]
    assert [*llama.encode(HELLO), *reply, *closing] == whole
    assert llama.chat_reply(HELLO, " Lima")[0] == reply
    qwen = opened(saved["byte_level"])
    assert [qwen.decode(part, special=True) for part in qwen.chat_reply(HELLO, "Lima")] == ["Lima", "<|im_end|>"]


def test_a_template_that_reads_the_clock(saved):
    tokenizer = opened(saved["byte_level"])
    tokenizer.hf.chat_template = "\n{{ strftime_now('%A, %B %-d, %Y') + '!' }}{{ enable_thinking }}"
    assert tokenizer.chat(HELLO) == "\nFriday, July 26, 2024!False"
    identity = tokenizer.identity
    pinned = opened(saved["byte_level"])
    pinned.hf.chat_template = Tokenizer.pinned_template(tokenizer.hf.chat_template)
    assert pinned.hf.apply_chat_template(HELLO, tokenize=False) == tokenizer.chat(HELLO)
    assert pinned.identity == identity


def test_a_base_model_that_ships_a_template(saved):
    assert opened(saved["byte_level"]).is_chat_model and opened(saved["sentence_piece"]).is_chat_model
    base = opened(saved["byte_level"], stop=[0])
    assert base.has_chat_template and not base.is_chat_model


def test_identity_follows_what_changes_tokens(saved, tmp_path):
    def identity(name, edit):
        folder = pathlib.Path(shutil.copytree(saved["byte_level"], tmp_path / name))
        rules = json.loads((folder / "tokenizer.json").read_text())
        edit(folder, rules)
        (folder / "tokenizer.json").write_text(json.dumps(rules))
        return opened(folder).identity

    found = [
        identity("same", lambda folder, rules: None),
        identity("template", lambda folder, rules: (folder / "chat_template.jinja").write_text(vocabularies.LLAMA2)),
        identity("merges", lambda folder, rules: rules["model"]["merges"].pop()),
        identity("case", lambda folder, rules: rules.update(normalizer={"type": "Lowercase"})),
        identity("bos", lambda folder, rules: rules.update(post_processor=None)),
        opened(saved["byte_level"], stop=[0]).identity,
    ]
    assert found[0] == opened(saved["byte_level"]).identity and len(set(found)) == len(found)


@pytest.mark.parametrize("name", ["Qwen2Tokenizer", "LlamaTokenizer", "GPT2Tokenizer", "PreTrainedTokenizerFast"])
def test_a_folder_without_a_vocabulary_is_refused(name, tmp_path):
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": name}))
    with pytest.raises(InputError, match="tokeniser"):
        Tokenizer(tmp_path, frozenset({1}), tiny.VOCAB)


def test_another_model_s_tokeniser_is_refused(saved):
    for stop, vocab in (([1], 200), ([31000], 32000)):
        with pytest.raises(InputError, match=f"does not fit the model: it has 320 tokens, and the model {vocab}"):
            opened(saved["sentence_piece"], stop, vocab)
    opened(saved["sentence_piece"], vocab=512)


def test_a_folder_with_tokenizer_model_alone(saved):
    import sentencepiece

    folder = pathlib.Path(saved["sentence_piece"])
    assert not (folder / "tokenizer.json").exists()
    expected = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model")).encode("red 漢\nLima")
    assert opened(folder).encode("red 漢\nLima") == (1, *expected)


def written(tokenizer, tokens, stop, **options):
    """The reply of a model that would write `tokens`, and how many of them it gets to write."""
    count = next((n for n in range(1, len(tokens)) if tokenizer.has_ended(tokens[:n], stop, **options)), len(tokens))
    return tuple(tokenizer.reply(tokens[:count], stop, **options)), count


def test_a_stop_string_may_be_a_special_token(saved):
    tokenizer = opened(saved["byte_level"], stop=[0])
    tokens = tokenizer.encode("red<|im_start|>.\n<|im_end|>cat")[1:]
    assert written(tokenizer, tokens, ["<|im_end|>"]) == (("red.\n", "stop"), tokens.index(1) + 1)
    assert written(tokenizer, tokens, ["\n<|im_end|>"])[0] == ("red.", "stop")
    assert written(tokenizer, tokens, ["never"])[0] == ("red.\ncat", "length")


def test_a_newline_among_byte_tokens(tokenizer):
    for text in ("é", "漢漢", "red 🙂🙂"):
        head = tokenizer.encode_after("a", f"{text}\n")
        tokens = head + tokenizer.encode_after("\n", "漢 cat")
        assert written(tokenizer, tokens, ["\n"]) == ((text, "stop"), len(head))


def test_white_space_may_open_a_task_s_reply(tokenizer):
    tokens = tokenizer.encode_after("a", "\n\nLima\nred")
    assert written(tokenizer, tokens, ["\n"])[0] == ("", "stop")
    assert written(tokenizer, tokens, ["\n"], after_text=True)[0] == ("\n\nLima", "stop")


def test_replies_end_at_the_first_stop_string(tokenizer):
    for seed, text in enumerate(vocabularies.texts(80, 12, seed=3)):
        stop, tokens = vocabularies.texts(2, 2, seed), tokenizer.encode_after("a", text)
        (reply, ended_by), count = written(tokenizer, tokens, stop)
        seen = tokenizer.decode(tokens[:count])
        assert reply == seen[: min((seen.index(one) for one in stop if one in seen), default=None)]
        assert (ended_by == "stop") == any(one in text for one in stop)
        assert not any(one in tokenizer.decode(tokens[: count - 1]) for one in stop)


def test_settled_text_is_never_taken_back(tokenizer):
    rng, special = random.Random(0), tokenizer.hf.bos_token
    for seed, text in enumerate(vocabularies.texts(150, 8, seed=4, extra=[special])):
        stop, tokens = vocabularies.texts(2, 3, seed, extra=[special]), list(tokenizer.encode_after("a", text))
        if seed % 2:
            tokens.insert(rng.randrange(len(tokens)), rng.randrange(3, 259))  # often half a character
        (reply, _), count = written(tokenizer, tokens, stop)
        assert all(reply.startswith(tokenizer.settled(tokens[:size], stop)) for size in range(count))
    assert tokenizer.settled(tokenizer.encode_after("a", "red cat sun"), [" sun moon"]) == "red cat"
    assert tokenizer.settled(tokenizer.encode_after("a", "red漢")[:-1], []) == "red"


def test_special_tokens_are_no_part_of_the_text(saved):
    tokenizer = opened(saved["sentence_piece"])
    reference = transformers.AutoTokenizer.from_pretrained(saved["sentence_piece"])
    tokens = reference.encode("Lima red")
    assert tokenizer.reply([*tokens, 2], []) == (" " + reference.decode(tokens, skip_special_tokens=True), "eos")
