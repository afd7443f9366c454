"""The log of a service that has its own process: one JSON object on each line of standard error.

A call adds fields to its object with `extra={"fields": {...}}`.
"""

import contextlib
import json
import logging
import os
import threading
from collections import deque
from datetime import UTC, datetime

from tensord_service.dispatch import hooks

_BACKLOG = 1 << 14  # lines; beyond it the oldest are dropped
_BATCH_SECONDS, _FLUSH_SECONDS = 0.1, 2.0


class _JsonHandler(logging.Handler):
    """Writes the log from a background thread, so that a slow or stuck reader cannot stop the service."""

    def __init__(self) -> None:
        super().__init__()
        self._pending: deque[tuple[float, str, str, dict[str, object]]] = deque(maxlen=_BACKLOG)
        self._is_closing = threading.Event()
        self._thread = threading.Thread(target=self._write, name="tensord-log", daemon=True)
        self._thread.start()

    def emit(self, record: logging.LogRecord) -> None:
        caller = hooks.request.get()
        fields: dict[str, object] = {"request_id": caller.id, "tenant": caller.tenant} if caller.id else {}
        fields.update(getattr(record, "fields", ()))
        if record.exc_info:
            fields["exception"] = logging.Formatter().formatException(record.exc_info)
        self._pending.append((record.created, record.levelname.lower(), record.getMessage(), fields))

    def close(self) -> None:
        self._is_closing.set()
        self._thread.join(_FLUSH_SECONDS)

    def _write(self) -> None:
        while not self._is_closing.wait(_BATCH_SECONDS) or self._pending:
            text = "".join([_line(*self._pending.popleft()) for _ in range(len(self._pending))]).encode()
            with contextlib.suppress(OSError):
                while text:
                    text = text[os.write(2, text) :]  # not sys.stderr, whose lock the exit would wait for


def _line(created: float, level: str, message: str, fields: dict[str, object]) -> str:
    time = datetime.fromtimestamp(created, UTC).isoformat(timespec="milliseconds")
    return json.dumps({"time": time, "level": level, "message": message, **fields}) + "\n"


def announce(text: str) -> None:
    """Print a line for whoever started the process. It is a single write, so that no log line can land inside it."""
    print(f"tensord: {text}\n", end="", flush=True)


def install(level: str) -> None:
    """Send all logging and warnings to the JSON log."""
    logging.basicConfig(handlers=[_JsonHandler()], force=True)
    logging.captureWarnings(True)
    logging.getLogger("tensord").setLevel(level.upper())
