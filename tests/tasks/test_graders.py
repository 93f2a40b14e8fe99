import pathlib
import random
import sys

import pytest

from drllm_jax.errors import InputError
from drllm_jax.tasks import graders
from drllm_jax.tasks.graders import Exact, Imported, Letter, Maths, Reply, Verbatim

REPLIES = 1000
LETTER_GRADERS = [Letter(), Letter(anywhere=False)]


def grade(grader, text, answer, ended_by="eos"):
    return grader.grade(Reply(text, ended_by), answer)


@pytest.mark.parametrize("grader", LETTER_GRADERS)
def test_letter_forms(grader):
    forms = [
        *("B", " B\n", "B. water", "(B)", "answer: B", "Answer: b", "b)", "**B**", "The correct answer is B."),
        *("B is right", "\\boxed{B}", "Answer: $B$", "$\\boxed{\\text{B}}$", "**Answer:** B", "**Answer**: (B) water"),
        *("Option B", "Option B is correct", "The answer is option B.", "Final answer:\n\\(B\\)", "B, I think"),
        *("<think>Answer: E</think>\n\nB", "B) water, not E", "[B]", '"B"', "B - water", "Answer: B because E is not"),
    ]
    assert {text: grade(grader, text, "B") for text in forms} == dict.fromkeys(forms, "correct")
    assert {text: grade(grader, text, "E") for text in forms} == dict.fromkeys(forms, "wrong")
    assert {grade(grader, text, "A") for text in ("A", "A. B cells", "Answer: A Paris", "A is correct")} == {"correct"}


@pytest.mark.parametrize("grader", LETTER_GRADERS)
def test_a_letter_counts_only_where_it_is_the_answer(grader):
    replies = [
        *("", "Because", "A plant needs water", "I think", "The answer is a plant", "Answer", "Answer: A or B"),
        *("A, B", "A/B", "(A) or (B)", "A and C", "**A** or **B**", "Option A is wrong.", "A is not right", "a.m."),
        *("Option A says that", "(A) is incorrect", "<think>Answer: A", "The answer is not A.", "A?", "\\boxed{A, B}"),
    ]
    assert {text: grade(grader, text, "A") for text in replies} == dict.fromkeys(replies, "unparsed")
    assert {grade(grader, text, "A", "length") for text in replies} == {"truncated"}


def test_a_letter_after_prose():
    for text in ("Option A is wrong. Answer: D", "I think the answer is (D).", "So \\boxed{D}", "Thus D is correct."):
        assert [grade(Letter(), text, gold) for gold in "AD"] == ["wrong", "correct"]
        assert grade(Letter(anywhere=False), text, "A") == "unparsed"
    assert grade(Letter(), "A. red\nB. blue\nAnswer: B", "B") == "correct"


def test_exact_answers_are_text():
    assert [grade(Exact(), text, "007") for text in (" 007 ", "7", "")] == ["correct", "wrong", "unparsed"]
    assert grade(Exact(), "1.5", "1.50") == grade(Exact(), "lima", "Lima") == "wrong"
    assert grade(Exact(), "cafe\u0301", "caf\u00e9") == "correct"
    assert grade(Exact(), "007", "007", "length") == "truncated"
    assert grade(Exact(), "\nLima", "Lima") == grade(Exact(), "<think>Quito?</think> Lima", "Lima") == "correct"


@pytest.mark.parametrize("grader", [Exact(), Maths(final=True)])
@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [("0.10000000149011612", "0.1", "0.11"), ("18.0", "18", "180"), ("true", "True", "False")],
)
def test_typed_golds(grader, gold, right, wrong):
    assert [grade(grader, text, gold) for text in (right, wrong)] == ["correct", "wrong"]


def test_exact_binary_fractions_keep_their_digits():
    assert graders.plain("0.0009765625") == "0.0009765625"


def test_arithmetic_wants_the_space_and_the_newline():
    replies = [(" 12", "stop"), (" 13", "stop"), ("12", "stop"), (" 12", "eos"), (" 12.", "stop")]
    assert [grade(Verbatim(), text, "12", end) for text, end in replies] == ["correct", "wrong", *["unparsed"] * 3]


@pytest.mark.parametrize(
    ("grader", "answer", "pieces"),
    [
        *(
            (
                grader,
                answer,
                [*"AAABBbaI .,)(\n*/?'$x", "Answer", ": ", " is", " or", " and", " not", " correct", "\nB."],
            )
            for grader in LETTER_GRADERS
            for answer in "AB"
        ),
        (Letter(anywhere=False), "A", [*"AC.}\n", "orrect", " answer", ":", " ", "Option ", "\\boxed{", "\\(", "\\)"]),
        (Exact(), "12", [*"12 .\n"]),
        (Exact(), "\u1ec7", [*"e \u0302\u0323\u00ea"]),
        (Verbatim(), "12", [*"12 .\n", " 12"]),
        (Maths(), "2", [*"22}} $.", "\\boxed{", "\\boxed ", "\\boxed{2}", "..."]),
        (Maths(opened="\\boxed{"), "2", [*"22}} ", "\\boxed{"]),
        (Maths(final=True), "2", ["\\boxed{2}", "\\boxed{3}", " "]),
    ],
)
def test_a_settled_verdict_holds_however_the_reply_goes_on(grader, answer, pieces, monkeypatch):
    monkeypatch.setattr(graders.maths, "equivalent", str.__eq__)
    monkeypatch.setattr(graders.maths, "stated", str.strip)
    rng = random.Random(0)
    for _ in range(REPLIES):
        text = "".join(rng.choices([*pieces, "<think>", "</think>"], k=rng.randrange(1, 8)))
        late = {grade(grader, text, answer, end) == "correct" for end in ("stop", "eos", "length")}
        for opening in (text[:size] for size in range(len(text) + 1)):
            if grader.is_settled(opening, answer):
                assert late == {grade(grader, opening, answer, "length") == "correct"}, (opening, text)
                break


@pytest.mark.parametrize(
    ("grader", "answer", "settled"),
    [
        (Letter(anywhere=False), "A", ["D", "B.", "A.", "A\n", "Bec", "Answer: B", "A) t", "A o"]),
        (Letter(), "A", ["B.", "Answer: A.", "B) t"]),
        (Exact(), "Bogot\u00e1", ["L", "Bog\u00f3t"]),
        (Maths(), "2", ["\\boxed{3}", "\\boxed{\\frac{4}{2}}", "$\\boxed 2$", "\\boxed{...} \\boxed{2}"]),
    ],
)
def test_verdicts_settle_at_the_first_character_that_decides_them(grader, answer, settled):
    for opening in settled:
        assert grader.is_settled(opening, answer) and not grader.is_settled(opening[:-1], answer), opening


def test_format_repairs_are_recognised():
    texts = (" 12.", " = 12", " 120", " 1.12", " -12")
    assert [Verbatim().mentions(text, "12") for text in texts] == [True, True, False, False, False]


def test_identity_covers_a_built_in_graders_code(tmp_path, monkeypatch):
    everyone = [Verbatim(), Exact(), *LETTER_GRADERS, Maths(), Maths(final=True)]
    before = [grader.identity for grader in everyone]
    assert len(set(before)) == len(everyone)
    for file in pathlib.Path(graders.__file__).parent.glob("*.py"):
        (tmp_path / file.name).write_bytes(file.read_bytes() + b"EDIT = 1\n" * (file.name == "symbolic.py"))
    monkeypatch.setattr(graders, "__file__", str(tmp_path / "graders.py"))
    monkeypatch.setattr(graders, "_digest_of", graders._digest_of.__wrapped__)
    assert [grader.identity == old for grader, old in zip(everyone, before, strict=True)] == [True] * 4 + [False] * 2


def test_own_grader():
    assert grade(Imported("operator:contains"), "it is 7", "7") == "correct"
    with pytest.raises(InputError, match="cannot import"):
        grade(Imported("nowhere:grade"), "", "")
    with pytest.raises(InputError, match="must return"):
        grade(Imported("operator:add"), "a", "b")
    with pytest.raises(InputError, match="raised TypeError"):
        grade(Imported("operator:sub"), "a", "b")


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)

    def write(name, text):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)

    yield write
    for name in [name for name in sys.modules if name.startswith("own_")]:
        del sys.modules[name]


@pytest.mark.parametrize(
    "files",
    [
        {"own_a.py": "import functools\ndef f(r, a, v): return v\ngrade = functools.partial(f, v=VERDICT)"},
        {"own_a.py": "class G:\n  def __call__(self, r, a): return VERDICT\ngrade = G()"},
        {"own_a.py": "from own_b import V\ngrade = lambda r, a: V", "own_b.py": "V = VERDICT"},
        {"own_a.py": "from own_b import grade", "own_b.py": "def grade(r, a): return VERDICT"},
        {
            "own_a.py": "import importlib\ngrade = lambda r, a: importlib.import_module('own_b').V",
            "own_b.py": "V=VERDICT",
        },
        {
            "own_a.py": "def grade(r, a):\n  from own_folder import b\n  return b.c.V",
            "own_folder/b.py": "from . import c",
            "own_folder/c.py": "import numpy\nV = VERDICT",
        },
    ],
)
def test_editing_an_own_grader_is_noticed(write, files):
    seen = []
    for verdict in ("True", "True", "False"):
        for name, text in files.items():
            write(name, text.replace("VERDICT", verdict))
        grader = Imported("own_a:grade")
        seen.append((grader.identity, grade(grader, "", "")))
    assert seen[0] == seen[1] and seen[1][0] != seen[2][0]
    assert [verdict for _, verdict in seen] == ["correct", "correct", "wrong"]


def test_a_grader_from_a_notebook_is_known_by_its_code(monkeypatch):
    identities = []
    for function in (lambda r, a: True, lambda r, a: True, lambda r, a: False):
        monkeypatch.setattr(sys.modules["__main__"], "own_grade", function, raising=False)
        identities.append(Imported("__main__:own_grade").identity)
    assert identities[0] == identities[1] != identities[2]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x = 1\ndef grade(r, a:\n", r"own_a\.py, line 2: '\(' was never closed"),
        ("import own_b", r"own_b\.py, line 1: ZeroDivisionError"),
        ("import sys\nsys.exit(3)", r"own_a\.py, line 2: SystemExit"),
        ("grade = 3", "not a function"),
    ],
)
def test_a_broken_grader_is_one_line(write, source, message):
    write("own_a.py", source)
    write("own_b.py", "1 / 0")
    with pytest.raises(InputError, match=message) as refusal:
        grade(Imported("own_a:grade"), "", "")
    assert "\n" not in str(refusal.value)
