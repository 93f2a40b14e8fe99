"""Faults that the user can mend, and how a command reports them."""

import contextlib
import io
import logging
import os
import sys
import warnings
from collections.abc import Iterator


class InputError(ValueError):
    """Bad input. The message names the cause and, where there is one, the fix."""


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """Ends a command with one line and a non-zero status, instead of a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the user's text may not fit the terminal's encoding
    if not os.environ.get("DRLLM_VERBOSE"):
        _quiet_libraries()
    try:
        yield
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("\ninterrupted", file=sys.stderr)
        sys.exit(130)


def _quiet_libraries() -> None:
    """Leaves their errors, and JAX's warnings, which tell of a GPU that it cannot use."""
    # These are read at import, and would undo the levels below.
    for variable in ("TRANSFORMERS_VERBOSITY", "HF_HUB_VERBOSITY", "DATASETS_VERBOSITY", "GRPC_VERBOSITY"):
        os.environ.setdefault(variable, "error")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    for name in ("httpx", "httpcore", "urllib3", "huggingface_hub", "transformers", "datasets", "absl", "matplotlib"):
        logging.getLogger(name).setLevel(logging.ERROR)
    if not sys.warnoptions:
        warnings.simplefilter("ignore", FutureWarning)


def first_line(error: BaseException) -> str:
    """The gist of a library's error."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
