"""Finding and comparing mathematical answers.

math-verify runs in a worker process. Its own time limit is a signal, which works only on the main thread and
cannot interrupt every computation, whereas a process can always be killed.
"""

import atexit
import functools
import json
import re
import select
import subprocess
import sys
import threading

TIME_LIMIT_SECONDS = 5.0
_INTEGER = re.compile(r"0|-?[1-9][0-9]*")
_LOCK = threading.Lock()


def boxes(text: str) -> list[str]:
    """The contents of each closed `\\boxed{}`, up to the first that stays open."""
    found = []
    for opening in re.finditer(r"\\(?:boxed|fbox)\s*\{", text):
        depth = 1
        for brace in re.finditer(r"\\.|[{}]", text[opening.end() :]):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if depth == 0:
                found.append(text[opening.end() : opening.end() + brace.start()].strip())
                break
        else:
            break
    return found


def first_box(text: str) -> str | None:
    return next(iter(boxes(text)), None)


def last_number(text: str) -> str | None:
    numbers = re.findall(r"(?:(?<![\w)])-)?(?:\d+(?:,\d{3}(?!\d))*(?:\.\d+)?|\.\d+)(?:/\d+)?", text)
    return numbers[-1].replace(",", "") if numbers else None


@functools.lru_cache(maxsize=2**16)
def equivalent(gold: str, guess: str) -> bool | None:
    """None if the comparison ran out of time."""
    if gold == guess or (_INTEGER.fullmatch(gold) and _INTEGER.fullmatch(guess)):
        return gold == guess
    with _LOCK:
        worker = _worker()
        assert worker.stdin and worker.stdout
        print(json.dumps([gold, guess]), file=worker.stdin, flush=True)
        answered = select.select([worker.stdout], [], [], TIME_LIMIT_SECONDS)[0]
        line = worker.stdout.readline() if answered else ""
        if line:
            return json.loads(line)
        _stop(worker)
        _worker.cache_clear()
        return None


@functools.cache
def _worker() -> subprocess.Popen[str]:
    # Its own session keeps Ctrl-C from reaching it, which would look like a time-out.
    worker = subprocess.Popen(
        [sys.executable, "-P", __file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    atexit.register(_stop, worker)
    assert worker.stdout
    if worker.stdout.readline() != "ready\n":
        raise OSError("the maths grader did not start; is math-verify installed?")
    return worker


def _stop(worker: subprocess.Popen[str]) -> None:
    worker.kill()
    worker.wait()


def _serve() -> None:
    import logging
    import signal

    from math_verify import LatexExtractionConfig, parse, verify

    def read(text: str) -> list:
        # Delimited, or a bare 2\sqrt{3} would be read as 2. LaTeX only: the other parser calls eval.
        return parse(f"$\\boxed{{{text}}}$", [LatexExtractionConfig()], parsing_timeout=None)

    logging.disable()
    replies, sys.stdout = sys.stdout, sys.stderr
    verify(read("\\frac{1}{2}"), read("x^2"), timeout_seconds=None)  # slow imports, off the clock
    print("ready", file=replies, flush=True)
    for line in sys.stdin:
        signal.alarm(int(4 * TIME_LIMIT_SECONDS))  # ends this process, should the run be killed meanwhile
        gold, guess = json.loads(line)
        print(json.dumps(bool(verify(read(gold), read(guess), timeout_seconds=None))), file=replies, flush=True)
        signal.alarm(0)


if __name__ == "__main__":
    _serve()
