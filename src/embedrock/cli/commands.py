"""The commands and their flags. Each imports what it needs when it runs, so that `--help` is quick."""

import contextlib
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from embedrock import lazy
from embedrock.cli.flags import check_one_word_a_flag, names, read_options, with_flags
from embedrock.cli.ranks import for_first_rank, on_ranks
from embedrock.cli.terminal import Terminal, print_json, print_results, say
from embedrock.data.columns.choices import ColumnChoices
from embedrock.data.messages import plural
from embedrock.data.sources.options import FileOptions
from embedrock.models.settings import Settings
from embedrock.report.text import show_labels, show_metrics
from embedrock.training.options import CHECKPOINT_EVERY, Job

_BRIEF_BYTES = 8 << 10
_RANK_TIMEOUT = 600

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


Data = Annotated[
    list[str],
    typer.Argument(
        metavar="FILE", help="CSV, TSV, JSON Lines, Parquet, Feather or ORC; a folder; or - for standard input."
    ),
]
Folder = Annotated[str, typer.Argument(metavar="DIR", help="A folder that train --out or export wrote.")]
Out = Annotated[str | None, typer.Option(metavar="DIR", help="Save the model and an HTML report here.")]
Json = Annotated[bool, typer.Option("--json", help="Print the results as one JSON object.")]
Device = Annotated[str, typer.Option(help="cpu, cuda, or reference for the slow NumPy back end.")]
RankTimeout = Annotated[float, typer.Option(help="Under torchrun, seconds to wait for another rank.")]


def _show_version(asked: bool) -> None:
    if asked:
        from importlib import metadata

        print(metadata.version("embedrock"))
        raise typer.Exit


@app.callback()
def embedrock(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Train models with large embedding tables, straight from a click log."""


@app.command()
@with_flags(FileOptions, ColumnChoices, Settings)
def train(
    files: Data,
    valid: Annotated[
        list[str] | None, typer.Option(metavar="FILE", help="Rows for early stopping.", show_default="a held-out tenth")
    ] = None,
    test: Annotated[list[str] | None, typer.Option(metavar="FILE", help="Rows to measure the final model on.")] = None,
    out: Out = None,
    init_model: Annotated[str | None, typer.Option(metavar="DIR", help="Continue this model on the new rows.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue the run in --out.")] = False,
    checkpoint_every: Annotated[
        float, typer.Option(help="Seconds between checkpoints in an epoch.")
    ] = CHECKPOINT_EVERY,
    rank_timeout: RankTimeout = _RANK_TIMEOUT,
    device: Device = "cpu",
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Train a model. Columns are typed by looking at them."""
    from embedrock.training.run import run

    check_one_word_a_flag(sys.argv, files)
    job = Job(
        files, valid or None, test or None, out, resume, checkpoint_every, device, read_options(flags), init_model
    )
    with on_ranks(device, rank_timeout, trains=True) as (exchange, terminal):
        if out is None:
            terminal.tell("Without --out DIR, the model is measured but not saved.")
        try:
            results = run(job, terminal, exchange).results
        except KeyboardInterrupt:
            terminal.tell("Interrupted." + (" Add --resume to continue from the last checkpoint." if out else ""))
            raise
    _finish(results, out, as_json)


@app.command()
@with_flags(FileOptions)
def evaluate(
    folder: Folder,
    files: Data,
    group: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Measure GAUC and NDCG within its values.")
    ] = None,
    weight: Annotated[str | None, typer.Option(metavar="COLUMN", help="Each row's weight in the metrics.")] = None,
    rank_timeout: RankTimeout = _RANK_TIMEOUT,
    device: Device = "cpu",
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Measure a model on labelled rows."""
    from embedrock.models.predictor import Predictor

    with on_ranks(device, rank_timeout) as (exchange, terminal):
        results = Predictor.open(folder, device, terminal, exchange).measure(files, flags, group, weight)
    if as_json:
        print_json(results)
    else:
        unseen = plural(sum(results["unseen"].values()), "unseen or rare value")
        say(f"{show_metrics(results)}  ({plural(results['rows'], 'row')}, {unseen})")
        for line in show_labels(results):
            say(line)


@app.command()
@with_flags(FileOptions)
def predict(
    folder: Folder,
    files: Data,
    keep: Annotated[list[str] | None, typer.Option(metavar="A,B", help="Columns to copy to the output.")] = None,
    rank_timeout: RankTimeout = _RANK_TIMEOUT,
    device: Device = "cpu",
    **flags: Any,
) -> None:
    """Write one prediction for each row, in order, as CSV on standard output."""
    from embedrock.backends.cpu.llvm.jit import brief_work
    from embedrock.cli.predictions import write_predictions
    from embedrock.models.predictor import Predictor

    is_brief = all(map(os.path.isfile, files)) and sum(map(os.path.getsize, files)) <= _BRIEF_BYTES
    has_bar = not sys.stdout.isatty()  # it would get among the predictions
    effort = brief_work() if is_brief else contextlib.nullcontext()
    with on_ranks(device, rank_timeout, bar=has_bar) as (exchange, terminal), effort:
        model, kept = Predictor.open(folder, device, terminal, exchange), names(keep or ()) or []
        header = [*kept, *model.parts.prediction_names]
        parts = model.predictions(files, flags, kept)
        write_predictions(sys.stdout, header, for_first_rank(exchange, parts), terminal.warn)


@app.command()
@with_flags(FileOptions)
def recommend(
    folder: Folder,
    files: Data,
    top: Annotated[int, typer.Option(min=1, help="Items for each row.")] = 10,
    seen: Annotated[
        list[str] | None, typer.Option(metavar="FILE", help="Leave out the items that it pairs with the row's --group.")
    ] = None,
    keep: Annotated[list[str] | None, typer.Option(metavar="A,B", help="Columns to copy to the output.")] = None,
    rank_timeout: RankTimeout = _RANK_TIMEOUT,
    device: Device = "cpu",
    **flags: Any,
) -> None:
    """Write a two-tower model's best items for each row, as CSV on standard output."""
    from embedrock.cli.predictions import recommendations, write_predictions
    from embedrock.models.predictor import Predictor

    check_one_word_a_flag(sys.argv, files)
    with on_ranks(device, rank_timeout, bar=not sys.stdout.isatty()) as (exchange, terminal):
        model, kept = Predictor.open(folder, device, terminal, exchange), names(keep or ()) or []
        found = model.recommendations(files, top, seen or None, flags, kept)
        parts = recommendations(for_first_rank(exchange, found), model.retriever.names)
        write_predictions(sys.stdout, [*kept, "row", "rank", "item", "score"], parts, terminal.warn)


@app.command()
def vectors(
    folder: Folder,
    column: Annotated[str, typer.Argument(metavar="COLUMN", help="A category, or a two-tower model's item.")],
    out: Annotated[str, typer.Argument(metavar="OUT", help="A Parquet file, with the columns value and vector.")],
) -> None:
    """Write a column's values and their vectors, for a nearest-neighbour index."""
    from embedrock.cli.predictions import write_vectors
    from embedrock.models.predictor import Predictor
    from embedrock.models.retrieval import vectors_of

    with Terminal() as terminal:
        model = Predictor.open(folder, "cpu", terminal)
        write_vectors(out, *(found := vectors_of(model.parts, model.scorer, column)))
    say(f"Wrote {plural(len(found[0]), 'vector')} to {out}.")


@app.command()
def export(
    folder: Folder,
    out: Annotated[
        str, typer.Argument(metavar="OUT", help="A new or empty folder, an earlier export, or an ONNX file.")
    ],
    dtype: Annotated[
        str | None,
        typer.Option(
            help="Of the tables: int8, int4, bfloat16, float16 or float32.", show_default="int8; ONNX: float32"
        ),
    ] = None,
    format: Annotated[str, typer.Option(help="embedrock or onnx.")] = "embedrock",
) -> None:
    """Write a small copy of a model, for predict, evaluate and serve. Or write it as ONNX."""
    from embedrock.models.predictor import Predictor, default_dtype

    dtype = default_dtype(format) if dtype is None else dtype
    with Terminal() as terminal:
        Predictor.open(folder, "cpu", terminal).export(out, dtype, format)
        if format != "onnx" and out.endswith(".onnx"):
            terminal.warn(f"{out} is a folder in Embedrock's own format. For an ONNX file, pass --format onnx.")
    say(f"Exported the model to {out}, with {dtype} tables.")


@app.command()
def serve(
    folder: Folder,
    host: Annotated[str, typer.Option(help="The address to listen on. There is no authentication.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535)] = 8501,
    name: Annotated[str, typer.Option(help="The model's name in URLs.")] = "model",
    workers: Annotated[int, typer.Option(min=1, max=256, help="Processes, which share one copy of the tables.")] = 1,
    top: Annotated[int, typer.Option(min=1, max=1000, help="A two-tower model's items for each query.")] = 10,
) -> None:
    """Answer requests over HTTP, as TensorFlow Serving does, with the newest model in DIR."""
    lazy.extra("serve", "embedrock.serving.server").serve(folder, host, port, name, workers, top)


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
    from embedrock.training.demo import run_demo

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
