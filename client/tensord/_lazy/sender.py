"""The requests that run what is pending: split to fit the service, and sent again without what failed."""

import contextlib
import math
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tensord._http import calls
from tensord._lazy import chunks
from tensord._lazy.batches import Plan, StepsField, Storing
from tensord._lazy.failures import copy_error
from tensord._lazy.graph import Node, Value
from tensord._lazy.leases import BATCH, Keeper
from tensord.spec.dtypes import Array
from tensord.spec.errors import (
    TRANSIENT_ERRORS,
    ConnectionFailedError,
    DeadlineError,
    NotFoundError,
    TensordError,
    TooLargeError,
    UnknownTemplateError,
)
from tensord.spec.program import KEPT_BY_PREFIX, MAX_STEPS
from tensord.spec.wire.safetensors import MAX_HEADER_BYTES

if TYPE_CHECKING:
    from tensord._http.connections import Connection

_MAX_BYTES = 256 << 20  # of a request, unless the service's cap is lower
_FEW_STEPS, _FEW_BYTES = 8, 1 << 20  # not worth splitting
_MAX_TEMPLATES = 4096


class Sender:
    """It learns the service's limits from its refusals. For one thread at a time."""

    def __init__(self, connection: "Connection", keeper: Keeper) -> None:
        self._connection, self._leases = connection, keeper
        self._cap, self._most_steps = _MAX_BYTES, MAX_STEPS
        self._most_together = sys.maxsize  # bytes of several uploads, once the service has had no memory for more
        self._templates: dict[str, StepsField] = {}  # by the id of steps that have run, how to send them next

    def lower_cap(self, limit: int) -> None:
        self._cap = min(self._cap, limit)

    def run(
        self, held: list[Value], read: Value | None, watched: Sequence[Node] = (), storing: Storing | None = None
    ) -> Array | None:
        """A request that fails has changed nothing. So leave out what failed, or make room, and send the rest again.

        Once several steps have failed, the rest goes in halves, or each further failure would cost all the steps again.
        """
        failures = 0
        while not (plan := Plan(held, read, watched, storing)).is_empty:
            if failures > 1 and len(plan.fresh) > _FEW_STEPS:
                failures = 1
                self._send_first_half(plan)
                continue
            try:
                outputs = self._send(plan)
            except TensordError as error:
                if not self._recover(plan, error, held):
                    raise
                failures += error.step is not None
            else:
                if outputs is None:
                    self._send_ahead(plan)
                elif len(outputs) < len(plan.fetch):  # the reply to a retry may lack some, so those are made again
                    storing = None
                else:
                    return None if read is None else outputs.get(read.name)
        return None

    def _send(self, plan: Plan) -> dict[str, Array] | None:
        """Gives what was fetched, or None if the plan must be split first."""
        riders = min(BATCH, self._cap // 1000)  # they fit in what `room` leaves
        self._leases.release_now(leaving=riders)
        release = self._leases.due(riders)
        field = self._templates.get(plan.text.template_id, "steps") if plan.steps else "steps"
        if field == "template_id" and not plan.may_refer:
            field = "template"
        request = plan.encode(list(release.values()), field)
        if field == "template" and self._is_too_large(plan, request):  # the plain form is shorter
            request = plan.encode(list(release.values()), field := "steps")
        if (self._is_too_large(plan, request) or self._is_crowded(plan)) and self._can_split(plan):
            return None
        try:
            outputs, rest = calls.decode_tensors(self._connection.send(request))
        except (KeyboardInterrupt, ConnectionFailedError, DeadlineError):
            for _, key in request.headers if plan.keep else ():  # it may have kept tensors whose refs never came
                self._leases.lease(
                    KEPT_BY_PREFIX + key.decode(), math.inf
                )  # nothing holds this lease, so it is due at once
            raise
        self._leases.released(release)
        if len(self._templates) >= _MAX_TEMPLATES:
            self._templates.clear()
        # The service is asked to remember only steps that have come twice, since most others never come again.
        self._templates[plan.text.template_id] = "template" if field == "steps" else "template_id"
        return plan.settle(outputs, rest, self._leases)

    def _recover(self, plan: Plan, error: TensordError, held: list[Value]) -> bool:
        if isinstance(error, UnknownTemplateError):
            self._templates[plan.text.template_id] = "template"
            return True
        if error.limit is not None and error.limit < self._cap:
            self._cap = error.limit
            return True
        if error.needed and _several_uploads(plan) and plan.upload_bytes > max(error.needed // 4, _FEW_BYTES):
            self._most_together = plan.upload_bytes // 2
            return True
        if isinstance(error, TRANSIENT_ERRORS):
            return False
        if isinstance(error, TooLargeError) and (error.step, error.input, error.mode, error.needed) == (None,) * 4:
            if len(plan.fresh) > 1 and error.limit is None:  # the service takes fewer steps
                self._most_steps = len(plan.steps) - 1
                return True
            if len(plan.fresh) == 1:  # even by itself, so a plan's length may never have been the cause
                error.step, self._most_steps = len(plan.steps) - 1, MAX_STEPS
        if (named := plan.input_of(error)) is None:
            return plan.blame(error)
        if not isinstance(error, NotFoundError) or named.lease is None:
            named.settle(copy_error(error))
            return True
        gone: dict[str, TensordError] = {named.lease.ref: error}
        with contextlib.suppress(TensordError):
            gone = self._leases.renew() | gone  # all at once, since a restart loses them all
        for value in plan.inputs.values():
            if value.lease is not None and (reason := gone.get(value.lease.ref)):
                value.lease = None
                if value.local is None:
                    value.settle(copy_error(reason))
                else:
                    held.append(value)
        return True

    def _is_too_large(self, plan: Plan, request: calls.Request) -> bool:
        size = request.body.size
        return size > self._cap or size - plan.upload_bytes > MAX_HEADER_BYTES or len(plan.steps) > self._most_steps

    def _is_crowded(self, plan: Plan) -> bool:
        return plan.upload_bytes > self._most_together and _several_uploads(plan)

    def _can_split(self, plan: Plan) -> bool:
        uploads = [value for value in plan.uploads if not value.is_client_only]
        return len(plan.fresh) > 1 or len(uploads) > 1 or any(plan.steps or x.upload_bytes > self.room for x in uploads)

    @property
    def room(self) -> int:
        return max(self._cap - 1024, 512) * 15 // 16

    def _send_ahead(self, plan: Plan) -> None:
        """Make part of a plan that is too large resident, in requests of its own."""
        uploads = [value for value in plan.uploads if not value.is_client_only]
        # In halves, an upload that only some steps read need never be resident.
        is_passing = len(uploads) > 1 and any(value.name not in plan.wanted for value in uploads)
        if not uploads or (len(plan.fresh) > 1 and (plan.upload_bytes < self._cap // 2 or is_passing)):
            self._send_first_half(plan)
            return
        batches: list[list[Value]] = [[]]
        size, together = 0, min(self.room, self._most_together)
        for value in uploads:
            if value.upload_bytes > self.room:
                self._upload_in_pieces(value)
            elif (size := size + value.upload_bytes + 512) > together or len(batches[-1]) == BATCH:
                batches.append([value])
                size = value.upload_bytes + 512
            else:
                batches[-1].append(value)
        for batch in batches:
            self.run(batch, None)

    def _send_first_half(self, plan: Plan) -> None:
        held, watched = plan.first_half()
        self.run(held, None, watched)

    def _upload_in_pieces(self, value: Value) -> None:
        assert value.local is not None
        whole = chunks.upload(self.run, value.local, value.dtype, value.device, self.room)
        value.lease, value.local = whole.lease, None
        value.settle(whole.error)


def _several_uploads(plan: Plan) -> bool:
    return sum([not value.is_client_only for value in plan.uploads]) > 1
