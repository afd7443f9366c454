"""Whether a request that failed is sent again, and when. No I/O here, so the blocking and the async client share it."""

import email.utils
import random
import ssl
import time

import httpx

from tensord._http.calls import Response
from tensord._http.transport import NotHTTPError
from tensord.spec.errors import InvalidArgumentError, show

LATER = (429, 503)  # the statuses that ask for another try
BAD_GATEWAY = (502, 504)  # a proxy lost its connection to the service, or gave up waiting for it
_FIRST_WAIT, _LONGEST_WAIT = 0.05, 3.0
_LONGEST_RETRY_AFTER = 60.0  # past this, the caller had better hear of it
_UNREACHED_RETRIES = 3  # a wrong URL is likelier than a restart

_jitter = random.SystemRandom()  # the caller's seed, or a fork, must not put clients in step


class Policy:
    """One connection's. `tries` counts those that have failed, and `began` is the monotonic time of the first."""

    def __init__(self, retries: int, deadline: float | None) -> None:
        if type(retries) is not int or retries < 0:
            raise InvalidArgumentError(f"retries is {show(retries)}; use a whole number, 0 or more")
        if deadline is not None and not (isinstance(deadline, int | float) and 0 < deadline < 1e9):
            raise InvalidArgumentError(f"deadline is {show(deadline)}; use a positive number of seconds, or None")
        self._retries, self.deadline = retries, deadline
        self.was_reached = False

    def seconds_left(self, began: float) -> float:
        return float("inf") if self.deadline is None else self.deadline - (time.monotonic() - began)

    def wait_after_break(self, error: httpx.RequestError, tries: int, began: float) -> float | None:
        """Seconds until the next try, or None for no more."""
        if not _is_lost(error):
            return None
        self.was_reached |= not isinstance(error, httpx.ConnectError)
        return self._wait(0.0, tries, began) if self.was_reached or tries <= _UNREACHED_RETRIES else None

    def wait_after_refusal(self, response: Response, tries: int, began: float) -> float | None:
        if response.status not in (*LATER, *BAD_GATEWAY) or (asked := _retry_after(response)) > _LONGEST_RETRY_AFTER:
            return None
        return self._wait(asked, tries, began)

    def _wait(self, asked: float, tries: int, began: float) -> float | None:
        backoff = min(_FIRST_WAIT * 2.0 ** min(tries - 1, 16), _LONGEST_WAIT)
        wait = max(backoff * _jitter.uniform(0.75, 1.25), asked * _jitter.uniform(1, 1.5))
        return wait if tries <= self._retries and wait < self.seconds_left(began) else None


def _is_lost(error: httpx.RequestError) -> bool:
    """Silence, a bad certificate and another protocol would all be the same the next time."""
    if isinstance(error, NotHTTPError) or not isinstance(error, httpx.NetworkError | httpx.RemoteProtocolError):
        return False
    cause: BaseException | None = error if isinstance(error, httpx.ConnectError) else None
    while cause is not None and not isinstance(cause, OSError):
        cause = cause.__cause__ or cause.__context__
    return isinstance(cause, ssl.SSLEOFError) or not isinstance(cause, ssl.SSLError | TimeoutError)


def _retry_after(response: Response) -> float:
    """In seconds. A proxy may give a date."""
    text = response.headers.get(b"retry-after", b"").strip()
    if text.isdigit():
        return float(text)
    try:
        return email.utils.parsedate_to_datetime(text.decode("latin-1")).timestamp() - time.time()
    except (ValueError, OverflowError):
        return 0.0
