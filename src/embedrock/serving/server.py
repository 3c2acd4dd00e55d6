"""Runs the workers, and the keeper of their model, until a signal stops them."""

import contextlib
import json
import logging.config
import os
import re
import signal
import tempfile
from pathlib import Path

import uvicorn

from embedrock.checkpoint.folder import as_folder
from embedrock.errors import InvalidArgumentError
from embedrock.serving.keeper import Keeper

_SHUTDOWN_SECONDS = 35  # for the requests in flight to finish; longer than `app.BODY_SECONDS`


def serve(folder: str, host: str, port: int, name: str, workers: int, top: int) -> None:
    if not re.fullmatch(r"\w[\w.-]*", name, re.ASCII):
        raise InvalidArgumentError(
            f"--name is part of a URL, so it takes letters, digits, '_', '-' and '.', not {name!r}."
        )
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # being told to stop is no failure
    logging.config.dictConfig(uvicorn.config.LOGGING_CONFIG)
    with contextlib.suppress(KeyboardInterrupt), tempfile.TemporaryDirectory(prefix="embedrock-") as store:
        # A worker is a new process, and Prometheus' client reads its setting when it is imported.
        os.environ.update(EMBEDROCK_SERVING=json.dumps([store, name, top, os.getpid()]), PROMETHEUS_MULTIPROC_DIR=store)
        with Keeper(as_folder(folder), Path(store)).watching():
            uvicorn.run(
                "embedrock.serving.app:create",
                factory=True,
                host=host,
                port=port,
                workers=workers,
                http="h11",  # which limits the headers to 64 KiB. httptools has no limit
                access_log=False,
                timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
            )
