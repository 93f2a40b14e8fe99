import concurrent.futures
import fractions
import random
import signal
import threading

import pytest

from drllm_jax.tasks import maths
from drllm_jax.tasks.graders import Maths, Reply


def grade(text, gold, ended_by="eos", *, final=True):
    return Maths(final=final).grade(Reply(text, ended_by), gold)


def rows(table):
    return [
        tuple(cell.strip().replace("\\N", "\n") for cell in line.split(" | ")) for line in table.strip().splitlines()
    ]


# The gold, and what the box holds.
EQUAL = rows(r"""
\frac{1}{2} | 0.5
2\sqrt{3} | \sqrt{12}
2\sqrt{3} | 2√3
2\sqrt{3} | 2*sqrt(3)
\{2,1\} | \{1, 2\}
1,000 | 1000
7200 | 7\,200
100000 | 1,00,000
\frac{\pi}{3} | pi/3
\frac{\pi}{3} | π/3
#### -6 | -6
The answer is $\frac12$. | 1/2
So $x=\boxed{2}$ or $x=\boxed{9}$. | 9, 2
$\frac{3}{4}$ | ¾
\frac{1}{3} | 0.333333
\frac{1}{6} | 0.1\overline{6}
0.30000000000000004 | 0.3
1.6\times10^{-19} | 1.6e-19
1.6\times10^{-19} | 16 x 10⁻²⁰
\frac{1}{2^{99}} | 2^{-99}
\frac{7}{2} | 3 1/2
-3.5 | -3\frac{1}{2}
3.5 | 3{,}5
6 | 2(3)
5 | x = 5
5 | \mathbf{5}
5 | \text{5 apples}
5 | 05
18 | \$18.00
18 | 18 dollars
18 | 18 \text{ eggs}
\$1,\!657 | 1657 \text{ dollars}
\frac{12}{5,\!525} | 12/5525
2500000 | 2.5 \text{ million}
2500000 | \$2.5 million
10\text{ cm} | 10
10\text{ cm} | 10 centimeters
5\text{ m} | 5m
5 m | 5\,\mathrm{m}
440\text{ cm}^2 | 440 \text{ square centimeters}
9.8\,\text{m/s}^2 | 9.8 m/s²
60 \text{ mph} | 60 \text{ miles per hour}
14 \text{ right triangles} | 14 triangles
90^\circ | 90
90^\circ | 90 \text{ degrees}
10^\circ, 50^\circ | 50, 10
\frac12 | \sin 30^\circ
50\% | 50
50\% | 0.5
0.125 | 12.5\%
12.5 | 12.5 percent
43_5 | 43_{5}
43_5 | 43
\text{A5}_{11} | A5_{11}
8\!:\!34 \text{ p.m.} | 08:34 PM
1 : 2 | \frac12
\text{Monday} | monday
\text{(C)} | C
\mbox{four} | 4
-12 \text{ or } -30 | -30, -12
1 \pm \sqrt{19} | 1+\sqrt{19}, 1-\sqrt{19}
x \in [-2,7] | [-2, 7]
(1, 2) | 1 < x < 2
(x+1)^2 | x**2 + 2x + 1
0.3x | 0.1x + 0.2x
3+4i | 4i+3
2xy | 2 yx
\frac16 | 0.1666...
5 | 5 m
9.8 | 9.8 m/s²
21 | 21^{\text{st}}
5 | \text{5th}
3.5 | 3½
7200 | 7.2 thousand
y = 2x + 3 | 4x - 2y + 6 = 0
(0.5, 3) | \left(\frac12, 3\right)
\begin{pmatrix} 1/3 \\ 2 \end{pmatrix} | \begin{bmatrix} 0.333333 \\ 2 \end{bmatrix}
""")
DIFFERENT = rows(r"""
\frac{1}{2^{99}} | \frac{1}{2^{98}}
1.6\times10^{-19} | 3.2\times10^{-19}
(1, 10^{-30}) | (1, 10^{-31})
\begin{pmatrix} 10^{-30} \\ 2 \end{pmatrix} | \begin{pmatrix} 10^{-31} \\ 2 \end{pmatrix}
x = 0.0000001 | x = 0.0000002
0 | 0.0000001
1 | 1.0000001
1234567.89 | 1234567.88
\frac{1}{3} | 0.33
\pi | 3.14
10^{70} | 10^{70}+1
4t | 4s
4t | 4
4 | 4t
2R | 2r
2 | 2 xy
2 | 2i
2\sqrt{3} | 2
5 | 2(3)
5 | 2 3
5 | 5 \text{ million}
5 | 5 \text{ or more}
5 | 5 squared
9 | 4 \text{ or } 9
So $\boxed{2}$ or $\boxed{9}$. | 9
10\text{ cm} | 10\text{ m}
10\text{ cm} | 10\text{ cm}^2
10\text{ km} | 10 km/h
10\text{ mW} | 10\text{ MW}
5\text{ cats} | 5\text{ dogs}
3\text{ cm}, 4\text{ cm} | 3\text{ m}, 4\text{ m}
\$5 | €5
30^\circ\text{C} | 30°F
90^\circ | 90 \text{ radians}
50\% | 0.5\%
50\% | 5000
43_5 | 43_6
101 | 101_2
8:34 | 4:17
8:34 \text{ a.m.} | 8:34 \text{ p.m.}
LQSX | XSQL
dog | god
1, 1, 2 | 1, 2
5\text{ mm} | 5\text{ Mm}
0.33 | 0.33\ldots
2 | 2st
5\text{ m/s} | 5\text{ s/m}
5\text{ N} | 5\text{ N m}
101_2+1 | 101_3+1
f'(x) | f(x)
x^2 + 1 = 0 | x^2 + 2 = 0
0.56 = 56\% | 0.57 = 57\%
4 | 2\sqrt{9} - 1
9 | 3\binom{4}{2}
(1, 2) | (2, 1)
[0, 1) | [0, 1]
x > 3 | x \ge 3
1, 234 | 1234
""")
# The gold, and a whole reply.
REPLIES = rows(r"""
7200 | She earns $7{,}200$.
\frac{3}{4} | The answer is $\frac{3}{4}$.
\frac{3}{4} | That leaves \frac{3}{4} of it.
\frac{3}{4} | That leaves 3/4 of it.
\frac{7}{2} | He walks 3 1/2 miles.
9 | \boxed{4} was a slip. It is \boxed{9}
9 | \boxed{4}, no: \boxed{9}
9 | <think>\boxed{4}</think> It is 9.
9 | Perhaps \boxed{4}.</think> It is 9.
9 | Give the final result as \boxed{...}.\N\boxed{9}
9 | It is 9. Give the final result as \boxed{...}.
9 | \boxed{9}. Put it in \boxed{\text{your answer}}.
2, 9 | So $x = \boxed{2}$ and $x = \boxed{9}$.
2, 9 | The roots are 2 and 9.
8 | It is $\boxed 8$, as 2 is too small.
1250 | 5-3 is 2, so she has $1,250.
1250 | It costs $5 a day and $1,250 in all.
1250 | From $5 to $1250
-5 | The balance is -$5.
15 | In 2020, 15 people came.
8 | To answer this, take 5 and add 3, which gives 8.
8 | The answer is 5 + 3 = 8.
8 | The answer is 8, since 2 is too small.
8 | The answer is 4. No, the answer is **8**.
8 | The answer is not 4. It is 8.
8 | The answer is eight.
8 | 16-8=8
0.28 | $\boxed{28}$ percent
5 | She has \boxed{5} minutes left.
0.28 | $28$ %
2.74 | It costs 2,74 € there.
1234567 | It is 1.234.567 in all.
5 | So \begin{align*} x &= 2+3 \\ &= 5 \end{align*}
5 | The answer is 2 apples + 3 apples = 5 apples.
5 | He came 5th.
-5 | The answer is negative 5.
21 | The answer is twenty-one.
2x+1 | The answer is 2x+1.
[0,1) | The answer is [0,1).
54000 | He pays $90,000 - $36,000 = $54,000
C | The answer is $C$, after 7 steps.
8 | So 8 is the value of $x$.
8 | Twice 4.\N#### 8
8 | The total (8) is even.
8 | So\N\[\N2 \cdot 4 = 8\N\]
0.0025 | About 2.5e-3 in all.
1.6\times10^{-19} | The charge is 1.6 x 10^-19 C.
2500000 | They paid $2.5 million.
1000.99 | It measures 1,000.99m².
0.28 | It lost $28$ percent.
5\text{ km} | She runs 5 kilometres in all.
5 | It costs $5 per hour.
2\sqrt{3} | The side is 2√3.
(1, 2) | They meet at (1, 2).
x^2+1 | x^2 + 1
\text{Monday} | The answer is Monday.
""")
WRONG_REPLIES = rows(r"""
200 | She earns $7{,}200$.
4 | The answer is $\frac{3}{4}$.
4 | \boxed{4} was a slip. It is \boxed{9}
9 | \boxed{4} or \boxed{9}
9 | It is 4 or 9.
5 | The balance is -$5.
5 | They paid $5 million.
5\text{ km} | She runs 5 miles.
3 | The side is 2√3.
19 | The charge is 1.6e-19.
5\text{ kW} | It is 5 MW.
5\text{ kg} | $\boxed{5}$ grams
30 | It ends at 8:30.
4 | The speed is 4t here.
""")


@pytest.mark.parametrize(("table", "verdict"), [(EQUAL, "correct"), (DIFFERENT, "wrong")])
def test_boxed_answers(table, verdict):
    assert [(gold, box) for gold, box in table if grade(f"\\boxed{{{box}}}", gold) != verdict] == []


@pytest.mark.parametrize(("table", "verdict"), [(REPLIES, "correct"), (WRONG_REPLIES, "wrong")])
def test_whole_replies(table, verdict):
    assert [(gold, reply) for gold, reply in table if grade(reply, gold) != verdict] == []


def test_replies_without_an_answer():
    for text in ("", "I do not know.", "<think>\\boxed{9}", "\\boxed{...}", "\\boxed{9} No: \\boxed{\\frac{1}{"):
        assert [grade(text, "9", end) for end in ("eos", "length")] == ["unparsed", "truncated"], text
    assert grade("first 1250", "1250", "length") == "truncated"


def test_the_built_in_task_reads_the_first_box_alone():
    assert grade("so \\boxed{0.5} or \\boxed{3}", "\\frac{1}{2}", final=False) == "correct"
    assert grade("\\boxed{\\frac{1}{2}", "1", final=False) == grade("2", "2", final=False) == "unparsed"


def spellings(value):
    """The usual ways to write a fraction whose decimals end."""
    sign, size = "-" * (value < 0), abs(value)
    top, bottom = size.numerator, size.denominator
    decimal = f"{float(size):,.3f}".rstrip("0").rstrip(".")
    mantissa, exponent = f"{float(size):.10e}".split("e")
    mantissa = mantissa.rstrip("0").rstrip(".")
    forms = [decimal.replace(",", comma) for comma in ("", ",", "{,}", ",\\!", "\\,", "\N{NARROW NO-BREAK SPACE}")]
    forms += [f"{float(size):.4f}", f"{mantissa}e{exponent}", f"{mantissa} \\times 10^{{{int(exponent)}}}"]
    forms += [f"{top}/{bottom}", f"\\frac{{{top}}}{{{bottom}}}", f"\\dfrac{{{2 * top}}}{{{2 * bottom}}}"]
    if top > bottom > 1:
        forms.append(f"{top // bottom}\\frac{{{top % bottom}}}{{{bottom}}}")
    return [minus + form for form in forms for minus in (sign, sign and "\N{MINUS SIGN}")]


UNITS = [
    ["\\text{ cm}", "\\,\\mathrm{cm}", " centimetres", " cm"],
    ["\\text{ km}", "\\mbox{ kilometers}", " km"],
    ["\\text{ cm}^2", " square centimeters", " cm\N{SUPERSCRIPT TWO}"],
    ["^\\circ", "^{\\circ}", "\N{DEGREE SIGN}", " degrees"],
    ["\\text{ hours}", " hr"],
    ["\\%", "%", " percent"],
]
GOLD_FORMS = ["@", "$@$", "#### @", "Add them.\n#### @", "So it is $\\boxed{@}$."]
REPLY_FORMS = [
    *("\\boxed{@}", "$\\boxed{ x = @ }$.", "\\boxed{7} was a slip: \\[\\boxed{@}\\]", "<think>\\boxed{7}</think>@"),
    *("The answer is $@$, not 7.", "From 7 we get \\(@\\).", "@"),
]


def check_restyled(rng, gold, same, others):
    gold = rng.choice(GOLD_FORMS).replace("@", gold)
    for answer, verdict in [(same, "correct"), *((other, "wrong") for other in others)]:
        reply = rng.choice(REPLY_FORMS).replace("@", answer)
        assert grade(reply, gold) == verdict, (gold, reply)


@pytest.mark.parametrize("seed", range(4))
def test_style_never_matters_and_value_sign_and_unit_always_do(seed):
    rng = random.Random(seed)

    def written(value, unit):
        return rng.choice(spellings(value)) + rng.choice(unit)

    for _ in range(25):
        size = rng.randrange(2, 10 ** rng.randrange(1, 8))
        value = fractions.Fraction(rng.choice([-1, 1]) * size, rng.choice([1, 1, 2, 4, 5, 8, 100]))
        unit, other_unit = rng.sample(UNITS, 2)
        others = [written(value + fractions.Fraction(1, 1000), unit), written(-value, unit), written(value, other_unit)]
        check_restyled(rng, written(value, unit), written(value, rng.choice([unit, [""]])), others)
        check_restyled(rng, written(value, [""]), written(value, [""]), [written(10 * value, [""])])


def test_style_never_matters_and_the_base_always_does():
    rng = random.Random(0)

    def written(digits, base):
        return f"{digits}" + rng.choice([f"_{base}", f"_{{{base}}}", chr(0x2080 + base), f"_{{\\text{{{base}}}}}"])

    for _ in range(40):
        digits, (base, other) = f"{rng.randrange(2, 200):b}", rng.sample(range(2, 10), 2)
        check_restyled(rng, written(digits, base), written(digits, base), [written(digits, other)])


def test_maths_off_the_main_thread():
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        assert thread.submit(grade, "\\boxed{1+1}", "2").result() == "correct"


def test_a_pathological_answer_times_out_and_grading_goes_on(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(maths, "CPU_SECONDS", 0.3)
        assert grade("\\boxed{9^{9^{9^{9}}}}", "3") == "timed_out"
    assert maths.equivalent("4", "2+2")


def test_a_busy_machine_decides_no_verdict(monkeypatch):
    assert maths.equivalent("5", "2+3")
    monkeypatch.setattr(maths, "CPU_SECONDS", 1.0)
    worker = maths._worker()
    worker.send_signal(signal.SIGSTOP)
    threading.Timer(1.5, worker.send_signal, [signal.SIGCONT]).start()
    assert grade("\\boxed{2+4}", "6") == "correct"
    worker.kill()  # as when memory runs out
    assert grade("\\boxed{2+5}", "7") == "correct"


def test_answers_never_run_as_code(tmp_path):
    code = f"open('{tmp_path}/ran','w')"
    wrapped = f"\\text{{{code}}}"
    for text in (code, wrapped, f"\\begin{{pmatrix}}{wrapped}\\end{{pmatrix}}", f"\\{{{wrapped}\\}}"):
        assert not maths.equivalent("1", text) and not maths.equivalent(text, "1")
        assert grade(f"The answer is ${text}$", "1") != "correct"
    assert not (tmp_path / "ran").exists()
