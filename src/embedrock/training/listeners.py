"""Two listeners for a run: one that notes the warnings for its results, and one for a notebook."""

import time
from collections.abc import Mapping
from typing import Any

from embedrock.models.listener import Listener
from embedrock.report.text import printable, show_epoch

_SECONDS_A_REFRESH = 0.25


class Noting(Listener):
    """Passes everything on to `inner`."""

    def __init__(self, inner: Listener) -> None:
        self.inner, self.warnings = inner, list[str]()
        vars(self).update({name: getattr(inner, name) for name in ("tell", "progress", "columns", "splits", "epoch")})

    def warn(self, message: str) -> None:
        self.warnings.append(self.inner.phrase(message))
        self.inner.warn(message)


class Printing(Listener):
    """Prints plain lines. Progress overwrites its own, which a notebook and a terminal both understand."""

    def __init__(self) -> None:
        self._shown = 0.0

    def tell(self, message: str) -> None:
        print(f"{printable(self.phrase(message)):20}", flush=True)

    def progress(self, stage: str, share: float) -> None:
        if (now := time.monotonic()) > self._shown + _SECONDS_A_REFRESH:
            self._shown = now
            print(f"{stage:14}{share:6.0%}", end="\r", flush=True)

    def epoch(self, record: Mapping[str, Any]) -> None:
        self.tell(show_epoch(record))
