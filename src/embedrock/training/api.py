"""`er.train`, which turns its arguments into a `Job` and runs it."""

from collections.abc import Callable
from typing import Any

from embedrock import arguments
from embedrock.checkpoint.folder import AnyPath
from embedrock.data.sources.options import Data
from embedrock.errors import InvalidArgumentError
from embedrock.keywords import naming_keywords
from embedrock.models.listener import Listener
from embedrock.models.model import Model
from embedrock.training.listeners import Printing
from embedrock.training.options import CHECKPOINT_EVERY, Job
from embedrock.training.run import run


def train(
    files: Data,
    *,
    valid: Data = None,
    test: Data = None,
    out: AnyPath | None = None,
    resume: bool = False,
    checkpoint_every: float = CHECKPOINT_EVERY,
    decimal: str | None = None,
    device: str = "cpu",
    init_model: AnyPath | None = None,
    callback: Callable[[dict[str, Any]], bool | None] | None = None,
    progress: bool = False,
    **options: Any,
) -> Model:
    """Train a model on files or on data in memory, as `embedrock train` does.

    What the command would warn of is a Python warning, and is listed in `results["warnings"]`.

    Args:
        files: A file, a folder of them, or a list of either. Or a pandas or Polars frame, an Arrow table or stream, a
            dict of columns, or a list of dicts.
        valid: Rows in such a form, for early stopping and calibration. By default, a tenth of `files` is held out.
        test: Rows to measure the final model on.
        out: A folder for the model, its checkpoints and an HTML report. By default, nothing is saved.
        resume: Whether to continue the run in `out`, with the options that it had.
        checkpoint_every: The seconds between checkpoints within an epoch.
        decimal: The decimal mark, "." or ",", for files that leave it open.
        device: "cpu", "cuda" or "reference".
        init_model: The folder of a finished model to continue on `files`. It changes only if it is also `out`.
        callback: Is called after each epoch with its `epoch` number and its `train` and `valid` metrics, as a dict. If
            it returns True, training ends as it would after the last epoch.
        progress: Whether to print progress and each epoch's metrics, in a form that suits a notebook.
        **options: The command's flags for files, columns, the model and training, with underscores:
            `header=False`, `label="click"`, `ignore=["id"]`, `multi={"genres": "|"}`, `layers=[400, 400]`.
    Returns:
        The model of the epoch that did best on the validation rows.
    Raises:
        InvalidArgumentError: An option or the data is bad, `out` holds something else, or training diverged.
        OSError: The model cannot be saved.
    Example:
        >>> with open("clicks.csv", "w") as file:
        ...     print("click,site", *(f"{i % 2},site{i % 4}" for i in range(400)), sep="\\n", file=file)
        >>> er.train("clicks.csv", model="fm", dim=4, epochs=2).results["epochs"]
        2
    """
    with naming_keywords():
        if callback is not None and not callable(callback):
            raise InvalidArgumentError(f"callback= takes a function, not {callback!r}.")
        options["decimal"] = decimal
        job = Job(files, valid, test, out, resume, checkpoint_every, device, options, init_model, callback)
        return run(job, Printing() if arguments.flag("progress=", progress) else Listener())
