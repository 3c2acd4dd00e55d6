"""Works out where a run starts from: nothing, its own checkpoint, or a model that it continues."""

import contextlib
import os
from pathlib import Path
from typing import Any

from embedrock import checkpoint
from embedrock.checkpoint.folder import as_folder
from embedrock.data.columns.encoder import Schema
from embedrock.data.columns.rules import LATEST
from embedrock.data.dataset.fitting import Earlier
from embedrock.data.sources.decimal_marks import ASK
from embedrock.data.sources.options import FILE_OPTIONS
from embedrock.errors import InvalidArgumentError
from embedrock.models import stored
from embedrock.models.folder import RunFolder, find_checkpoint
from embedrock.models.listener import Listener
from embedrock.training import options
from embedrock.training.continuing import Predecessor
from embedrock.training.options import Job


class Start:
    """Holds the options of a run, and what it takes over. Files that it needs stay open until `files` closes."""

    def __init__(self, job: Job, folder: RunFolder, listener: Listener, files: contextlib.ExitStack) -> None:
        self.source = folder.newest() if job.resume else None
        """The checkpoint that is resumed."""
        if job.resume and self.source is None:
            listener.warn(f"{folder.path} holds no run to resume, so training starts from the beginning.")
        self.run: dict[str, Any] = {}
        if self.source:
            with checkpoint.reading(self.source) as reader:
                model, self.run = stored.read_section(reader), reader.section(stored.RUN_SECTION)
        self.predecessor, self.is_in_place = None, False
        if (path := self.run.get("init_model") if job.init_model is None else job.init_model) is not None:
            reader = files.enter_context(checkpoint.reading(find_checkpoint(as_folder(path), lambda message: None)))
            self.predecessor, self.is_in_place = Predecessor(reader), os.path.samefile(path, folder.path)
            if self.source and self.run.get("init_identity") != reader.identity:
                if not self.is_in_place:
                    raise InvalidArgumentError(
                        f"--resume: the run in {folder.path} did not start from the model that is now in {path}. "
                        "Leave --resume out to train afresh."
                    )
                self.source, self.run = None, {}  # what is there is the model to continue, or the finished result

        given = {name: value for name, value in job.options.items() if value is not None}
        self.reading = {name: given[name] for name in given.keys() & FILE_OPTIONS}
        self.earlier = self.predecessor.earlier() if self.predecessor else None
        if self.source:
            self._take_over(model, self.run, given, "--resume", folder.path)
            if not self.earlier and (schema := Schema.from_stored(model)).rules is not LATEST:
                self.earlier = Earlier(schema)
        elif self.predecessor:
            self._take_over(
                self.predecessor.section, self.predecessor.run, given, "--init-model", self.predecessor.path
            )
        else:
            self.choices, self.settings = options.split_options(given)
            options.explain_settings(given, self.settings, listener.warn, listener.tell)
        if self.predecessor and self.choices.keep_values and not self.predecessor.run["choices"].get("keep_values"):
            raise InvalidArgumentError(f"--keep-values: the model in {path} has only the hashes of its own values.")

    def _take_over(self, model: Any, run: Any, given: dict[str, Any], flag: str, path: Path) -> None:
        before = model["settings"] | run["choices"]
        if "label" in given and not before.get("labels"):
            before["label"] = before["label"] or model["label"]["name"]  # naming what was guessed changes nothing
        decimal = None if model["decimal"] == ASK else model["decimal"]
        self.reading = run.get("reading", {"decimal": decimal}) | self.reading
        self.choices, self.settings = options.take_over(before, given, flag, path)
