"""Faults that the user can mend, and how a command reports them."""

import contextlib
import sys
from collections.abc import Iterator


class InputError(ValueError):
    """Bad input. The message names the cause and, where there is one, the fix."""


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """Ends a command with one line and a non-zero status, instead of a traceback."""
    try:
        yield
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("\ninterrupted", file=sys.stderr)
        sys.exit(130)


def first_line(error: BaseException) -> str:
    """The gist of a library's error."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
