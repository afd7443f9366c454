"""The log of a service that has its own process: one JSON object on each line of standard error."""

import contextlib
import json
import logging
import os
import threading
from collections import deque
from datetime import UTC, datetime

from tensord_service.dispatch import hooks

_BACKLOG = 1 << 14  # lines; beyond it the oldest are dropped
_BATCH_SECONDS, _LAST_SECONDS = 0.1, 2.0


class _Lines(logging.Handler):
    """A thread writes them, so that a slow or stuck reader of the log cannot stop the service."""

    def __init__(self) -> None:
        super().__init__()
        self._waiting: deque[tuple[float, str, str, dict[str, object]]] = deque(maxlen=_BACKLOG)
        self._is_closing = threading.Event()
        self._thread = threading.Thread(target=self._write, name="tensord-log", daemon=True)
        self._thread.start()

    def emit(self, record: logging.LogRecord) -> None:
        caller = hooks.request.get()
        facts: dict[str, object] = {"request_id": caller.id, "tenant": caller.tenant} if caller.id else {}
        facts.update(getattr(record, "fields", ()))
        if record.exc_info:
            facts["exception"] = logging.Formatter().formatException(record.exc_info)
        self._waiting.append((record.created, record.levelname.lower(), record.getMessage(), facts))

    def close(self) -> None:
        self._is_closing.set()
        self._thread.join(_LAST_SECONDS)

    def _write(self) -> None:
        while not self._is_closing.wait(_BATCH_SECONDS) or self._waiting:
            text = "".join([_line(*self._waiting.popleft()) for _ in range(len(self._waiting))]).encode()
            with contextlib.suppress(OSError):
                while text:
                    text = text[os.write(2, text) :]  # not sys.stderr, whose lock the exit would wait for


def _line(created: float, level: str, message: str, facts: dict[str, object]) -> str:
    time = datetime.fromtimestamp(created, UTC).isoformat(timespec="milliseconds")
    return json.dumps({"time": time, "level": level, "message": message, **facts}) + "\n"


def announce(text: str) -> None:
    """A line for whoever started the process. It is one write, or a line of the log could land before its end."""
    print(f"tensord: {text}\n", end="", flush=True)


def install(level: str) -> None:
    logging.basicConfig(handlers=[_Lines()], force=True)
    logging.captureWarnings(True)
    logging.getLogger("tensord").setLevel(level.upper())
