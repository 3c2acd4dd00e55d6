"""The `embedrock` command: argument parsing and printing."""

import os
import sys

from embedrock.cli.commands import app
from embedrock.cli.terminal import complain
from embedrock.errors import Error, InvalidArgumentError


def main() -> None:
    """Exit with 2 for bad input, 1 for a failure of the machine, and 130 after Ctrl-C."""
    try:
        app(prog_name="embedrock")
    except BrokenPipeError:  # as after `| head`; Python would report it again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (Error, OSError, MemoryError) as error:
        complain(str(error) or "Out of memory.")
        sys.exit(2 if isinstance(error, InvalidArgumentError) else 1)
