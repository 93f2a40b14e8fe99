"""`python -m tests.disturbed PATTERN COUNT FLAGS...` is the main command, killed just before its COUNTth
file that matches PATTERN would appear."""

import os
import pathlib
import re
import signal
import sys

from drllm_jax import main
from drllm_jax.methods import paper, trainer

pattern, count, *flags = sys.argv[1:]
matched, replace = [], pathlib.Path.replace


def replace_or_die(partial, target):
    matched.extend([target] * bool(re.search(pattern, str(target))))
    if len(matched) == int(count):
        os.kill(os.getpid(), signal.SIGKILL)
    return replace(partial, target)


pathlib.Path.replace = replace_or_die
paper.CHECKPOINT_SECONDS = trainer.CHECKPOINT_SECONDS = 0
main.main(["main", *flags])
