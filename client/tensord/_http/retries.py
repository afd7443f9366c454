"""Decide whether and when to retry a request. This module does no I/O, so the blocking and async clients share it."""

import email.utils
import random
import ssl
import time

import httpx

from tensord._http.calls import Response
from tensord._http.transport import NotHTTPError
from tensord.spec.errors import InvalidArgumentError, show

RETRY_LATER = (429, 503)  # These statuses ask the client to try again.
BAD_GATEWAY = (502, 504)  # A proxy lost its connection to the service, or gave up waiting for it.
_FIRST_WAIT, _LONGEST_WAIT = 0.05, 3.0
_LONGEST_RETRY_AFTER = 60.0  # A longer wait is reported to the caller instead.
_UNREACHED_RETRIES = 3  # If the service was never reached, a wrong URL is more likely than a restart.

_jitter = random.SystemRandom()  # Clients that share a seed, or were forked, must not retry at the same moment.


class RetryPolicy:
    """One connection's retry limit and deadline, with exponential backoff and jitter.

    In its methods, `tries` is the number of failed attempts, and `start_time` is the monotonic time of the first.
    """

    def __init__(self, retries: int, deadline: float | None) -> None:
        if type(retries) is not int or retries < 0:
            raise InvalidArgumentError(f"retries is {show(retries)}; use a whole number, 0 or more")
        if deadline is not None and not (isinstance(deadline, int | float) and 0 < deadline < 1e9):
            raise InvalidArgumentError(f"deadline is {show(deadline)}; use a positive number of seconds, or None")
        self._retries, self.deadline = retries, deadline
        self.was_reached = False

    def seconds_left(self, start_time: float) -> float:
        return float("inf") if self.deadline is None else self.deadline - (time.monotonic() - start_time)

    def wait_after_error(self, error: httpx.RequestError, tries: int, start_time: float) -> float | None:
        """Return the seconds to wait after a network error, or None to give up."""
        if not _is_connection_lost(error):
            return None
        self.was_reached |= not isinstance(error, httpx.ConnectError)
        return self._wait(0.0, tries, start_time) if self.was_reached or tries <= _UNREACHED_RETRIES else None

    def wait_after_status(self, response: Response, tries: int, start_time: float) -> float | None:
        """Return the seconds to wait after an error response, or None to give up."""
        if response.status not in (*RETRY_LATER, *BAD_GATEWAY):
            return None
        retry_after = _retry_after(response)
        return None if retry_after > _LONGEST_RETRY_AFTER else self._wait(retry_after, tries, start_time)

    def _wait(self, retry_after: float, tries: int, start_time: float) -> float | None:
        backoff = min(_FIRST_WAIT * 2.0 ** min(tries - 1, 16), _LONGEST_WAIT)
        wait = max(backoff * _jitter.uniform(0.75, 1.25), retry_after * _jitter.uniform(1, 1.5))
        return wait if tries <= self._retries and wait < self.seconds_left(start_time) else None


def _is_connection_lost(error: httpx.RequestError) -> bool:
    """Return whether a retry could help. A timeout, a bad certificate or the wrong protocol would only repeat."""
    if isinstance(error, NotHTTPError) or not isinstance(error, httpx.NetworkError | httpx.RemoteProtocolError):
        return False
    cause: BaseException | None = error if isinstance(error, httpx.ConnectError) else None
    while cause is not None and not isinstance(cause, OSError):
        cause = cause.__cause__ or cause.__context__
    return isinstance(cause, ssl.SSLEOFError) or not isinstance(cause, ssl.SSLError | TimeoutError)


def _retry_after(response: Response) -> float:
    """Return the Retry-After header in seconds, or 0 if there is none. A proxy may send it as a date."""
    text = response.headers.get(b"retry-after", b"").strip()
    if text.isdigit():
        return float(text)
    try:
        return email.utils.parsedate_to_datetime(text.decode("latin-1")).timestamp() - time.time()
    except (ValueError, OverflowError):
        return 0.0
