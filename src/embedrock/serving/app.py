"""The web application of one worker."""

import asyncio
import contextlib
import gc
import json
import os
import signal
import time
from collections.abc import AsyncIterator
from pathlib import Path

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from embedrock.errors import InvalidArgumentError
from embedrock.serving import metrics, protocol
from embedrock.serving.versions import POLL_SECONDS, Version, log, newest

BODY_SECONDS = 30
_SMALL_BYTES = 256 << 10  # a larger request is answered on another thread, so that it holds up no other


class _Worker:
    def __init__(self, store: str, name: str, top: int, keeper: int) -> None:
        """`keeper` is the id of the process that runs the `Keeper`."""
        self._store, self._name, self._top, self._keeper = Path(store), name, top, keeper
        self._tallies = metrics.Tallies()
        self._model = Version(newest(self._store))
        metrics.VERSION.set(int(self._model.number))

    @contextlib.asynccontextmanager
    async def lifespan(self, app: Starlette) -> AsyncIterator[None]:
        task = asyncio.create_task(self._follow())
        yield
        task.cancel()

    async def _follow(self) -> None:
        """Switch to each new version of the model, and publish the counts by column."""
        tried = self._model.number
        while True:
            await asyncio.sleep(POLL_SECONDS)
            if self._keeper not in (os.getpid(), os.getppid()) or not (self._store / "newest").is_symlink():
                log.error("Stopping, since the server's first process or its folder %s is gone.", self._store)
                return signal.raise_signal(signal.SIGTERM)  # or it would serve an old model for ever
            self._tallies.publish()
            if (folder := newest(self._store)).name != tried:
                tried = folder.name
                try:
                    self._model = await asyncio.to_thread(Version, folder)
                except Exception as error:
                    log.error("Still serving version %s. %s", self._model.number, error)
                metrics.VERSION.set(int(self._model.number))
                self._tallies.publish()
                gc.collect()  # the old model's tables stay mapped until it is gone

    def _chosen(self, request: Request) -> Version:
        """Return the model for the whole of one request."""
        model, asked = self._model, request.path_params
        if request.method != "POST" and request.url.path.endswith(":predict"):
            raise HTTPException(405, "Predictions take POST.", {"Allow": "POST"})
        if asked["name"] != self._name or asked.get("version", model.number) != model.number:
            raise HTTPException(404, f"This server has only the model {self._name!r}, at version {model.number}.")
        return model

    async def predict(self, request: Request) -> Response:
        start, model = time.perf_counter(), self._chosen(request)
        body = await _read_body(request)
        if len(body) <= _SMALL_BYTES and not model.parts.catalogue:  # searching a catalogue is slow even for one row
            answer, findings = protocol.answer(model, body, self._top)
        else:
            answer, findings = await asyncio.to_thread(protocol.answer, model, body, self._top)
        self._tallies.add(model, findings.tally)
        metrics.ROWS.inc(findings.rows)
        metrics.SECONDS.observe(time.perf_counter() - start)
        return Response(answer, media_type="application/json")

    async def status(self, request: Request) -> Response:
        return JSONResponse(protocol.status(self._name, self._chosen(request)))

    async def metadata(self, request: Request) -> Response:
        return JSONResponse(protocol.metadata(self._name, self._chosen(request)))

    async def overview(self, request: Request) -> Response:
        return JSONResponse({"status": "alive", "models": [self._name]})

    async def metrics(self, request: Request) -> Response:
        self._tallies.publish()
        return Response(metrics.page(), media_type=CONTENT_TYPE_PLAIN_0_0_4)


async def _read_body(request: Request) -> bytes:
    size, parts = int(request.headers.get("content-length", 0)), []
    if size <= protocol.MOST_BYTES:
        size = 0
        async with asyncio.timeout(BODY_SECONDS):
            async for part in request.stream():
                parts.append(part)
                if (size := size + len(part)) > protocol.MOST_BYTES:
                    break
    if size > protocol.MOST_BYTES:
        raise protocol.TooLarge(f"The body has more than {protocol.MOST_BYTES:,} bytes, which is the limit.")
    return b"".join(parts)


async def _refuse(request: Request, error: Exception) -> Response:
    match error:
        case HTTPException():
            status, message = error.status_code, error.detail
        case InvalidArgumentError():
            status, message = 413 if isinstance(error, protocol.TooLarge) else 400, protocol.explain(error)
        case TimeoutError() | ClientDisconnect():
            status, message = 408, f"The body did not arrive within {BODY_SECONDS} seconds."
        case _:
            status, message = 500, "The server failed. Its log has the cause."
    metrics.ERRORS.labels(status).inc()
    return JSONResponse({"error": message}, status, getattr(error, "headers", None))


def create() -> Starlette:
    """Load the model, and warm it. The server calls this in each worker before it listens."""
    worker = _Worker(*json.loads(os.environ["EMBEDROCK_SERVING"]))
    routes = []
    for model in "/v1/models/{name}", "/v1/models/{name}/versions/{version}":
        routes.append(Route(f"{model}:predict", worker.predict, methods=["POST"]))
        routes += Route(model, worker.status), Route(f"{model}/metadata", worker.metadata)
    routes += Route("/metrics", worker.metrics), Route("/v1/models", worker.overview), Route("/", worker.overview)
    errors = HTTPException, InvalidArgumentError, TimeoutError, ClientDisconnect, Exception
    return Starlette(routes=routes, exception_handlers=dict.fromkeys(errors, _refuse), lifespan=worker.lifespan)
