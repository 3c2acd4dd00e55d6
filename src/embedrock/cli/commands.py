"""The commands and their flags. Each imports what it needs when it runs, so that `--help` is quick."""

import csv
import os
import sys
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

import typer

from embedrock.cli.terminal import Terminal, print_json, print_results, say
from embedrock.data.messages import plural
from embedrock.errors import InvalidArgumentError
from embedrock.models.describing import show_metrics
from embedrock.models.settings import MODELS, OPTIMIZER_RATES, Settings

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _column_flag(text: str, metavar: str) -> Any:
    return typer.Option(help=text, metavar=metavar, rich_help_panel="Columns")


def _model_flag(text: str, default: object, panel: str = "Model") -> Any:
    """Unset, a flag is None, so that `--resume` can tell it from one that was given."""
    return typer.Option(help=text, show_default=str(default), rich_help_panel=panel)


def _training_flag(text: str, default: object) -> Any:
    return _model_flag(text, default, "Training")


Data = Annotated[list[str], typer.Argument(metavar="FILE", help="CSV, TSV, Parquet or JSON Lines, or a folder.")]
Folder = Annotated[str, typer.Argument(metavar="DIR", help="A folder that train --out or export wrote.")]
Out = Annotated[str | None, typer.Option(metavar="DIR", help="Save the model and an HTML report here.")]
Json = Annotated[bool, typer.Option("--json", help="Print the results as one JSON object.")]
Device = Annotated[str, typer.Option(help="cpu, cuda, or reference for the slow NumPy back end.")]
Decimal = Annotated[str | None, _column_flag("The decimal mark, where a file leaves it open.", "MARK")]


def _show_version(asked: bool) -> None:
    if asked:
        print(metadata.version("embedrock"))
        raise typer.Exit


@app.callback()
def embedrock(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Train models with large embedding tables, straight from a click log."""


@app.command()
def train(
    context: typer.Context,
    files: Data,
    valid: Annotated[
        list[str] | None, typer.Option(metavar="FILE", help="Rows for early stopping.", show_default="a held-out tenth")
    ] = None,
    test: Annotated[list[str] | None, typer.Option(metavar="FILE", help="Rows to measure the final model on.")] = None,
    out: Out = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue the run in --out.")] = False,
    checkpoint_every: Annotated[float, typer.Option(help="Seconds between checkpoints within an epoch.")] = 300,
    rank_timeout: Annotated[float, typer.Option(help="Under torchrun, seconds to wait for another rank.")] = 600,
    device: Device = "cpu",
    as_json: Json = False,
    label: Annotated[str | None, _column_flag("The column to predict, if it is not label or click.", "COLUMN")] = None,
    positive: Annotated[str | None, _column_flag("The label's value that counts as 1.", "VALUE")] = None,
    numeric: Annotated[list[str] | None, _column_flag("Columns that are numbers.", "A,B")] = None,
    categorical: Annotated[list[str] | None, _column_flag("Columns that are categories or ids.", "A,B")] = None,
    ignore: Annotated[list[str] | None, _column_flag("Columns to leave out.", "A,B")] = None,
    multi: Annotated[list[str] | None, _column_flag("A list column and its separator.", "'A=|'")] = None,
    min_count: Annotated[int | None, _model_flag("Values seen fewer times share one row.", 2, "Columns")] = None,
    decimal: Decimal = None,
    model: Annotated[str | None, _model_flag(", ".join(MODELS) + ".", Settings.model)] = None,
    dim: Annotated[int | None, _model_flag("The length of each value's vector.", Settings.dim)] = None,
    table_dtype: Annotated[str | None, _model_flag("float32, bfloat16 or float16.", Settings.table_dtype)] = None,
    layers: Annotated[
        str | None, _model_flag("The hidden widths, with commas.", ",".join(map(str, Settings.layers)))
    ] = None,
    cross_layers: Annotated[int | None, _model_flag("DCN-v2's cross layers.", Settings.cross_layers)] = None,
    dropout: Annotated[float | None, _model_flag("The share of hidden units dropped.", Settings.dropout)] = None,
    batch_norm: Annotated[
        bool | None, typer.Option("--batch-norm", help="Normalise the hidden layers.", rich_help_panel="Model")
    ] = None,
    l2: Annotated[float | None, _model_flag("The penalty on each vector that a batch touches.", "by rows")] = None,
    optimizer: Annotated[
        str | None, _training_flag(f"For the tables: {', '.join(OPTIMIZER_RATES)}.", "Adam; FTRL for lr")
    ] = None,
    learning_rate: Annotated[
        float | None, _training_flag("Adam's, for the dense layers.", Settings.learning_rate)
    ] = None,
    table_rate: Annotated[float | None, _training_flag("The rate of --optimizer.", "by optimizer")] = None,
    linear_rate: Annotated[float | None, _training_flag("FTRL's, for linear weights.", "by columns")] = None,
    batch_size: Annotated[int | None, _training_flag("Examples in a step.", "1024; less for a small file")] = None,
    patience: Annotated[int | None, _training_flag("Stop after this many stalled epochs.", Settings.patience)] = None,
    epochs: Annotated[int | None, _training_flag("The most epochs to train.", Settings.epochs)] = None,
    seed: Annotated[int | None, _training_flag("Decides every random choice.", Settings.seed)] = None,
) -> None:
    """Train a model. Columns are typed by looking at them."""
    from embedrock.models import training
    from embedrock.models.options import OPTIONS
    from embedrock.models.ranks import launched

    _check_one_word_a_flag(sys.argv, files)
    options = {name: value for name, value in context.params.items() if name in OPTIONS} | {
        "numeric": _names(numeric),
        "categorical": _names(categorical),
        "ignore": _names(ignore),
        "multi": dict(map(_list_column, multi)) if multi else None,
        "layers": None if layers is None else _widths(layers),
    }
    job = training.Job(files, valid or None, test or None, out, resume, checkpoint_every, decimal, device, options)
    with launched(device, rank_timeout) as ranks, Terminal() as terminal:
        if not ranks.is_first:
            try:
                training.run(job, terminal, ranks)
            except InvalidArgumentError:  # the first rank has it too, and says so
                raise typer.Exit(2) from None
            return
        if out is None:
            terminal.tell("Without --out DIR, the model is measured but not saved.")
        try:
            results = training.run(job, terminal, ranks).results
        except KeyboardInterrupt:
            terminal.tell("Interrupted." + (" Add --resume to continue from the last checkpoint." if out else ""))
            raise
    _finish(results, out, as_json)


@app.command()
def evaluate(
    folder: Folder, files: Data, decimal: Decimal = None, device: Device = "cpu", as_json: Json = False
) -> None:
    """Measure a model on labelled rows."""
    from embedrock.models.model import load_model

    with Terminal() as terminal:
        results = load_model(folder, device, terminal).evaluate(files, decimal=decimal)
    if as_json:
        print_json(results)
    else:
        unseen = plural(sum(results["unseen"].values()), "unseen or rare value")
        say(f"{show_metrics(results)}  ({plural(results['rows'], 'row')}, {unseen})")


@app.command()
def predict(folder: Folder, files: Data, decimal: Decimal = None, device: Device = "cpu") -> None:
    """Write one prediction for each row, in order, as CSV on standard output."""
    from embedrock.models.model import load_model, prediction_name, stream_predictions

    with Terminal(bar=not sys.stdout.isatty()) as terminal:  # a bar would get among the predictions
        model = load_model(folder, device, terminal)
        header = prediction_name(model) + "\n"
        for predictions in stream_predictions(model, files, decimal):
            sys.stdout.write(header + "\n".join(map(repr, predictions.tolist())) + "\n")
            header = ""  # it waits for the first rows, so that a file that is refused prints nothing
        print(header, end="", flush=True)


@app.command()
def export(
    folder: Folder,
    out: Annotated[str, typer.Argument(metavar="OUT", help="A new or empty folder, or an earlier export.")],
    dtype: Annotated[str, typer.Option(help="Of the tables: int8, int4, bfloat16, float16 or float32.")] = "int8",
) -> None:
    """Write a small copy of a model, for predict and evaluate."""
    from embedrock.models.model import load_model

    with Terminal() as terminal:
        load_model(folder, "cpu", terminal).export(out, dtype=dtype)
    say(f"Exported the model to {out}, with {dtype} tables.")


@app.command()
def inspect(
    folder: Annotated[str, typer.Argument(metavar="DIR", help="A trained model, or a saved engine.")],
    as_json: Json = False,
) -> None:
    """Check a checkpoint's files, and show what it holds."""
    from embedrock.cli.inspection import describe_checkpoint, print_checkpoint

    with Terminal() as terminal:
        description = describe_checkpoint(folder, terminal)
    (print_json if as_json else print_checkpoint)(description)


@app.command()
def demo(
    rows: Annotated[int, typer.Option(min=1000, help="Training rows to generate.")] = 200_000,
    out: Out = None,
    device: Device = "cpu",
    as_json: Json = False,
) -> None:
    """Generate a click log, and train on it."""
    from embedrock.models.demo import run_demo

    with Terminal() as terminal:
        terminal.tell(f"Generating {rows:,} rows in Criteo's layout. The log is made up, from a model that is known.")
        results = run_demo(rows, out, device, terminal)
    _finish(results, out, as_json)
    if not as_json:
        say(f"best possible test AUC {results['best_possible_auc']:.4f}, by the model that generated the log")


def _finish(results: dict[str, Any], out: str | None, as_json: bool) -> None:
    from embedrock.models.folder import REPORT

    (print_json if as_json else print_results)(results)
    if out is not None:
        Terminal().tell(f"Saved the model in {out}. Its report is {Path(out, REPORT)}.")


def _names(values: Iterable[str] | None) -> list[str] | None:
    """A name that holds a comma is quoted, as in CSV."""
    lines = (line for value in values or () for line in value.splitlines())
    names = [name.strip() for row in csv.reader(lines, skipinitialspace=True) for name in row]
    return list(filter(None, names)) or None


def _list_column(text: str) -> tuple[str, str]:
    name, equals, separator = text.partition("=")
    return name, separator if equals else "|"


def _widths(text: str) -> list[int]:
    try:
        return [int(width) for width in text.split(",") if width.strip()]
    except ValueError:
        raise InvalidArgumentError(f"--layers takes widths such as 256,128, not {text!r}.") from None


def _check_one_word_a_flag(words: list[str], files: list[str]) -> None:
    """A second word after a flag is a training file. After `--test test-*.csv`, that would leak silently."""
    words = [part for word in words for part in (word.split("=", 1) if word.startswith("--") else [word])]
    for flag, _, following in zip(words, words[1:], words[2:], strict=False):
        if len(files) == 1 or following not in files:
            continue
        if flag in ("--valid", "--test"):
            raise InvalidArgumentError(
                f"{flag} takes one file or folder, so {following} would be trained on. Repeat {flag} for each file, "
                "or name all training files before it."
            )
        if flag in ("--numeric", "--categorical", "--ignore", "--layers") and not os.path.exists(following):
            raise InvalidArgumentError(
                f"{following} does not exist. If it belongs to {flag}, join the values with commas and no spaces."
            )
