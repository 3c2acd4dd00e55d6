"""What the commands print. Results go to standard output, and all else to standard error.

Rich is imported only for a table or a terminal, since that takes longer than predicting a few rows.
"""

import functools
import json
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from types import TracebackType
from typing import Any, Self

from embedrock.data.messages import plural
from embedrock.models.listener import Listener
from embedrock.report.text import (
    COLUMN_HEADINGS,
    NUMERIC_HEADINGS,
    REFITTED,
    labels_of,
    printable,
    show_column,
    show_epoch,
    show_labels,
    show_metrics,
    show_split,
)

_WIDTH_IN_A_FILE = 240


@functools.cache  # so that messages go above the progress bar
def console(*, stderr: bool = False) -> Any:
    """With markup off, a name such as `[red]` in the user's file is printed as it is."""
    from rich.console import Console

    result = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not result.is_terminal:
        result.width = _WIDTH_IN_A_FILE
    return result


def say(text: str, *, stderr: bool = False, style: str = "") -> None:
    if (stream := sys.stderr if stderr else sys.stdout) and stream.isatty():
        console(stderr=stderr).print(printable(text), style=style, soft_wrap=True)
    elif stream:
        print(printable(text), file=stream, flush=True)


def complain(message: str) -> None:
    say(f"error: {message}", stderr=True, style="red")


def print_json(content: Any) -> None:
    print(json.dumps(content, indent=2, allow_nan=False))


def table(headings: Sequence[str], rows: Iterable[Sequence[str]], numeric: Collection[str]) -> Any:
    from rich.table import Table
    from rich.text import Text

    result = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        result.add_column(heading, justify="right" if heading in numeric else "left", overflow="fold")
    for row in rows:
        result.add_row(*(Text(printable(cell)) for cell in row))
    return result


def print_columns(labels: Mapping[str, Any], columns: Sequence[Mapping[str, Any]], *, stderr: bool = False) -> None:
    for label in labels_of(labels):
        say(f"label: {label['name']} ({label['task']})", stderr=stderr)
    console(stderr=stderr).print(
        table(COLUMN_HEADINGS[:-1], (show_column(column)[:-1] for column in columns), NUMERIC_HEADINGS)
    )


def print_results(results: Mapping[str, Any]) -> None:
    say(
        f"{results['model']}, {results['parameters']:,} parameters: kept epoch {results['best_epoch']} of "
        f"{results['epochs']}, {results['examples_per_second']:,.0f} examples/s, "
        f"{results['seconds']['total']:.1f} s in all"
    )
    for split in ("valid", "test"):
        if results[split]:
            say(f"{split:5}  {show_metrics(results[split])}  ({plural(results['rows'][split], 'row')})", style="bold")
            for line in show_labels(results[split]):
                say(line)
    if previous := results.get("diagnostics", {}).get("previous"):
        say(f"On the same rows, the model that was continued has {show_metrics(previous)}.")
    if results["settings"].get("refit"):
        say(REFITTED)


def _progress_bar() -> Any:
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

    bar = Progress(
        TextColumn("{task.description}"),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        console=console(stderr=True),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,  # drawing holds the interpreter's lock, and so pauses training
    )
    bar.add_task("", total=1)
    return bar


class Terminal(Listener):
    """Shows a run on standard error, with a progress bar if that is a terminal."""

    def __init__(self, *, bar: bool = True) -> None:
        self._stage, self._bar = "", _progress_bar() if bar and sys.stderr and sys.stderr.isatty() else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self._bar and self._bar.live.is_started:
            self._bar.stop()

    def tell(self, message: str) -> None:
        say(message, stderr=True)

    def phrase(self, message: str) -> str:
        return message

    def warn(self, message: str) -> None:
        say(f"warning: {message}", stderr=True, style="yellow")

    def progress(self, stage: str, share: float) -> None:
        if not self._bar:
            return
        if stage != self._stage:
            self._stage = stage
            self._bar.reset(self._bar.task_ids[0], description=stage)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], completed=share)

    def columns(self, labels: Mapping[str, Any], columns: Sequence[Mapping[str, Any]]) -> None:
        print_columns(labels, columns, stderr=True)
        self.tell("To change a type: --numeric, --categorical, --multi or --ignore.")

    def splits(self, paths: Mapping[str, Sequence[str]], rows: Mapping[str, int]) -> None:
        for split in filter(rows.get, rows):
            self.tell(f"{split:5}  {show_split(paths[split], rows[split])}")

    def epoch(self, record: Mapping[str, Any]) -> None:
        self.tell(show_epoch(record))
