import concurrent.futures

import hypothesis
import hypothesis.strategies as st
import pytest

from drllm_jax.errors import InputError
from drllm_jax.tasks import maths
from drllm_jax.tasks.graders import Exact, Imported, Letter, Maths, Reply, Verbatim


def grade(grader, text, answer, ended_by="eos"):
    return grader.grade(Reply(text, ended_by), answer)


@pytest.mark.parametrize(
    "text",
    [
        "B",
        " B\n",
        "B. water",
        "(B)",
        "answer: B",
        "Answer: b",
        "b)",
        "**B**",
        "The correct answer is B.",
        "B is right",
    ],
)
def test_letter_forms(text):
    assert grade(Letter(), text, "B") == "correct"
    assert grade(Letter(), text, "E") == "wrong"


@pytest.mark.parametrize("text", ["", "Because", "A plant needs water", "I think", "The answer is a plant", "Answer"])
def test_prose_is_no_letter(text):
    assert grade(Letter(), text, "A") == "unparsed"
    assert grade(Letter(), text, "A", "length") == "truncated"


def test_exact_answers_are_text():
    assert [grade(Exact(), text, "007") for text in (" 007 ", "7", "")] == ["correct", "wrong", "unparsed"]
    assert grade(Exact(), "1.5", "1.50") == "wrong"
    assert grade(Exact(), "cafe\u0301", "caf\u00e9") == "correct"
    assert grade(Exact(), "007", "007", "length") == "truncated"


def test_arithmetic_wants_the_space_and_the_newline():
    replies = [(" 12", "stop"), (" 13", "stop"), ("12", "stop"), (" 12", "eos"), (" 12.", "stop")]
    assert [grade(Verbatim(), text, "12", end) for text, end in replies] == [
        "correct",
        "wrong",
        *["unparsed"] * 3,
    ]


PIECES = st.lists(st.sampled_from([*"ABb12 .(\n}{'", "Answer", ":", " is", "The ", "\\boxed{", "x"]), max_size=6)


@hypothesis.settings(max_examples=600)
@hypothesis.given(PIECES.map("".join), PIECES.map("".join), st.sampled_from(["stop", "eos", "length"]))
def test_a_settled_verdict_holds_however_the_reply_goes_on(opening, rest, ended_by):
    for grader, answer in (
        (Letter(), "A"),
        (Letter(), "B"),
        (Exact(), "12"),
        (Verbatim(), "12"),
        (Maths(), "2"),
    ):
        if grader.is_settled(opening, answer):
            early, late = (
                grade(grader, opening, answer, "length"),
                grade(grader, opening + rest, answer, ended_by),
            )
            assert (early == "correct") == (late == "correct")


@pytest.mark.parametrize(
    ("text", "answer", "verdict"),
    [
        ("\\boxed{2}", "2", "correct"),
        ("so \\boxed{0.5} or \\boxed{3}", "\\frac{1}{2}", "correct"),
        ("\\boxed{\\sqrt{12}}", "2\\sqrt{3}", "correct"),
        ("\\boxed{2}", "2\\sqrt{3}", "wrong"),
        ("\\boxed{\\{1, 2\\}}", "\\{2,1\\}", "correct"),
        ("\\boxed{1000}", "1,000", "correct"),
        ("\\boxed{\\frac{1}{2}", "1", "unparsed"),
        ("2", "2", "unparsed"),
    ],
)
def test_maths_off_the_main_thread(text, answer, verdict):
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        assert thread.submit(grade, Maths(), text, answer).result() == verdict


def test_reasoning_without_a_box():
    assert grade(Maths(last_number=True), "5-3 is 2, so she has $1,250.", "1250") == "correct"
    assert grade(Maths(last_number=True), "first 1250", "1250", "length") == "truncated"


def test_a_pathological_answer_times_out_and_grading_goes_on(monkeypatch):
    assert maths.equivalent("3", "1+2")
    with monkeypatch.context() as patch:
        patch.setattr(maths, "TIME_LIMIT_SECONDS", 1.0)
        assert grade(Maths(), "\\boxed{9^{9^{9^{9}}}}", "3") == "timed_out"
    assert maths.equivalent("4", "2+2")


def test_answers_never_run_as_code(tmp_path):
    code = f"open('{tmp_path}/ran','w')"
    for text in (
        code,
        f"\\text{{{code}}}",
        f"\\begin{{pmatrix}}\\text{{{code}}}\\end{{pmatrix}}",
        f"\\{{\\text{{{code}}}\\}}",
    ):
        assert not maths.equivalent("1", text) and not maths.equivalent(text, "1")
    assert not (tmp_path / "ran").exists()


def test_format_repairs_are_recognised():
    assert [Verbatim().mentions(text, "12") for text in (" 12.", " = 12", " 120", " 1.12", " -12")] == [True] * 2 + [
        False
    ] * 3


def test_own_grader():
    assert grade(Imported("operator:contains"), "it is 7", "7") == "correct"
    with pytest.raises(InputError, match="cannot import"):
        grade(Imported("nowhere:grade"), "", "")
    with pytest.raises(InputError, match="must return"):
        grade(Imported("operator:add"), "a", "b")
    with pytest.raises(InputError, match="raised TypeError"):
        grade(Imported("operator:sub"), "a", "b")
