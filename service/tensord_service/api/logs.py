"""The log of a service that has its own process: one JSON object on each line of standard error."""

import json
import logging
from datetime import UTC, datetime

from tensord_service.dispatch import budget


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"time": time, "level": record.levelname.lower(), "message": record.getMessage()}
        if (caller := budget.caller.get()).id:
            line.update(request_id=caller.id, tenant=caller.owner)
        line.update(getattr(record, "facts", ()))
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


def install(level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json())
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("tensord").setLevel(level.upper())
