"""The `embedrock` command: argument parsing and printing. Little is imported until signals are handled."""

import gc
import io
import os
import signal
import sys

from embedrock.errors import Error, InvalidArgumentError

_OBJECTS_BETWEEN_COLLECTIONS = 200_000  # imports make many objects and no garbage; Python's default is 700


class _WithoutPandas:
    """Hides pandas, which PyArrow imports wherever it is installed, in a third of a second."""

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name == "pandas" and "torch" not in sys.modules:  # torch looks for packages, and expects no error
            raise ModuleNotFoundError("The embedrock command does not use pandas.", name=name)


def run_process() -> None:
    """Run `main` in a process that does nothing else, and so may be set up for it."""
    sys.meta_path.insert(0, _WithoutPandas())
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")  # or its idle threads spin for a tenth of a second
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    received: list[int] = []

    def interrupt(number: int, frame: object) -> None:
        received.append(number)
        # `timeout` and a closing terminal send their signal twice, which must not cut the cleaning up short.
        if number == signal.SIGINT or not isinstance(sys.exception(), KeyboardInterrupt):
            raise KeyboardInterrupt

    handled = [s for s in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if signal.getsignal(s) != signal.SIG_IGN]
    try:
        for number in handled:
            signal.signal(number, interrupt)
        main()
    finally:
        for number in handled:
            signal.signal(number, signal.SIG_DFL)
        gc.freeze()  # spares the collections at exit
        if received:  # whatever was raised: an import may turn the interrupt into another error
            sys.exit(128 + received[0])


def main() -> None:
    """Exit with 2 for bad input, 1 for a failure of the machine, and 130 after Ctrl-C."""
    from embedrock.cli.commands import app
    from embedrock.cli.terminal import complain

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as standard error does for what its encoding lacks
    try:
        app(prog_name="embedrock")
    except BrokenPipeError:  # as after `| head`; Python would report it again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (Error, OSError, MemoryError) as error:
        complain(str(error) or "Out of memory.")
        sys.exit(2 if isinstance(error, InvalidArgumentError) else 1)
