"""The tensors of one connection: what is pending, and when it runs."""

import atexit
import contextlib
import os
import threading
import weakref
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tensord._http import calls
from tensord._lazy import chunks, placeholders, signatures
from tensord._lazy.batches import Plan, Storing
from tensord._lazy.failures import raise_again
from tensord._lazy.graph import Node, Value
from tensord._lazy.leases import Connect, Keeper
from tensord._lazy.scopes import Scope
from tensord._lazy.sender import Sender
from tensord._lazy.signatures import Literals, Signature
from tensord._lazy.tapes import Tape
from tensord.spec import dtypes
from tensord.spec.dtypes import Array, DType
from tensord.spec.errors import (
    ConnectionFailedError,
    ForkError,
    QuotaError,
    TensordError,
)
from tensord.spec.ops import OPS
from tensord.spec.tensor import DependsOnData

if TYPE_CHECKING:
    from tensord._http.connections import Connection

MAX_PENDING = 2048  # steps and uploads; this many run without waiting for a read
MAX_PENDING_BYTES = 256 << 20  # of snapshots, likewise

_sessions: weakref.WeakSet["Session"] = weakref.WeakSet()


class Device(str):
    """A device's name. It also knows its service, so `device=x.device` puts a new tensor beside `x`."""

    __slots__ = ("session",)
    session: "Session"

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return str, (str(self),)


class Session:
    """Recording takes no lock, so it never waits for a request. Requests take turns."""

    def __init__(self, connection: "Connection", connect_aside: Connect, *, eager: bool) -> None:
        self.connection, self.is_eager = connection, eager
        self.is_forked = self.is_closed = self.has_abstract_values = False
        self.writing = threading.RLock()  # a write reads a tensor's value, and then replaces it
        self._leases = Keeper(connect_aside)
        connection.reclaim_memory = self._leases.reclaim_memory
        self.sender = Sender(connection, self._leases)
        self._devices: dict[str, Device] = {}
        self._holders: deque[weakref.ref[Any]] = deque()  # tensors whose `_value` may be pending
        self._shelved: list[weakref.ref[Any]] = []  # those of a request that failed as a whole, or was interrupted
        self._watched: deque[Node] = deque()  # steps that a mode waits for
        self._tracers: list[None] = []  # a count, for any thread
        self.tapes: tuple[Tape, ...] = ()
        self._recorded = self._snapshot_bytes = 0
        self._cut: Hashable = None  # the caller's instruction after which a long run of ops was last sent
        self._running = threading.RLock()
        _sessions.add(self)

    def device(self, name: str) -> Device:
        name = "cuda" if name == "cuda:0" else str(name)
        if name not in self._devices:
            device = Device(name)
            device.session = self
            self._devices.setdefault(name, device)
        return self._devices[name]

    def record(
        self,
        signature: Signature,
        operands: Sequence[Value],
        literals: Literals,
        device: Device,
        scope: Scope | None,
        replay: Sequence[Node] = (),
    ) -> list[Value]:
        node, values = Node(signature, operands, literals, scope, replay), []
        for kind in signature.results:
            value = Value(None if type(kind) is DependsOnData else kind.shape, kind.dtype, device, node)  # type: ignore[arg-type]
            values.append(value)
            node.out.append(value.name)
        self._recorded += 1
        if signature.is_symbolic or (self.has_abstract_values and any(x.is_abstract for x in operands)):
            self.has_abstract_values = True
            placeholders.mark(node, values)
        elif scope is not None and scope.is_watched:
            scope.expect(self)
            self._watched.append(node)
        for tape in self.tapes:
            tape.follow(node, values)
        return values

    def step(
        self, name: str, device: Device, scope: Scope | None, given: dict[str, Any], replay: Sequence[Node] = ()
    ) -> list[Value]:
        """Record an op whose arguments are values and plain settings."""
        op = OPS[name]
        return self.record(*signatures.resolve(op, op.complete(given), device, None), device, scope, replay)

    def emit(self, name: str, device: Device, scope: Scope | None = None, /, **given: Any) -> Value:
        """`step`, for an op of one result."""
        return self.step(name, device, scope, given)[0]

    @contextlib.contextmanager
    def taping(self, tape: Tape) -> Iterator[None]:
        with self.writing:
            self.tapes = (*self.tapes, tape)
        try:
            yield
        finally:
            with self.writing:
                self.tapes = tuple([other for other in self.tapes if other is not tape])

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """Nothing runs unasked, so that what is recorded does not depend on how much was pending."""
        self._tracers.append(None)
        try:
            yield
        finally:
            self._tracers.pop()

    def is_taped(self, value: Value) -> bool:
        return bool(self.tapes) and any(value in tape for tape in self.tapes)

    def snapshot(self, array: Array, device: Device) -> Value:
        self._recorded += 1
        self._snapshot_bytes += array.nbytes
        return Value.of(array, device)

    def upload_now(self, array: Array, dtype: DType, device: Device) -> Value:
        """In place of a snapshot, which would be as large as the array."""
        self.run()
        with self._running:
            value = chunks.upload(self.sender.run, array, dtype, device, min(self.sender.room, chunks.CLUSTER_BYTES))
        raise_failure([value])
        return value

    def hold(self, tensor: Any) -> None:
        """The next request keeps this tensor's value, if the caller still holds the tensor then."""
        self._holders.append(weakref.ref(tensor))

    def catch_up(self, last: Node | None = None) -> None:
        """After an op: run what is pending if that has grown large, or if each op is to run at once."""
        if self._tracers:
            return
        if self.is_eager:
            ran = self.run()[1]
            self._leases.release_now()
            raise_failure(ran)
        elif (
            (self._recorded >= MAX_PENDING and self._cuts_after(last))
            or len(self._holders) >= 8 * MAX_PENDING
            or self._snapshot_bytes >= MAX_PENDING_BYTES
        ):
            self.run()

    def _cuts_after(self, last: Node | None) -> bool:
        """Cut a long loop at the same place each time, so that its parts are one program that the service knows."""
        place = None if last is None else (last.code, last.offset)
        if self._cut in (None, place) or self._recorded >= 2 * MAX_PENDING:
            self._cut = place
            return True
        return False

    def sync(self, values: Sequence[Value] | None = None) -> None:
        """Run what is pending, and raise the first failure among `values`, or among all that ran."""
        for value in values or ():
            placeholders.require_data(value)
        with self._running:
            if values is None:
                self._holders.extend(self._shelved)
                self._shelved = []
            ran = self.run(values or ())[1]
            self._leases.release_now()
        raise_failure(ran if values is None else values)

    def run_watched(self) -> None:
        with self._running:  # another thread's request may have them
            if self._watched and not self.is_forked:
                self.run()

    def read(self, value: Value) -> Array:
        """Read-only if the value keeps it."""
        self.check_process()
        placeholders.require_data(value)
        array = value.local
        if array is None and value.error is None:
            is_large = value.shape is not None and chunks.is_large(value.device, value.nbytes)
            array = self._read_in_pieces(value) if is_large else self.run(read=value)[0]
        raise_failure([value])
        assert array is not None
        return array

    def load(self, name: str, device: Device) -> Value:
        """The present version of a stored tensor, resident."""
        request = calls.json_request("/v1/run", {"inputs": {"x": {"ref": name}}, "keep": ["x"], "device": device})
        request = request._replace(headers=(calls.idempotency_header(),))
        try:
            entry = calls.decode_json(self.connection.send(request))["kept"]["x"]
        except QuotaError:  # pending steps may be all that holds earlier ones
            self.run()
            self._leases.release_now()
            entry = calls.decode_json(self.connection.send(request))["kept"]["x"]
        value = Value(tuple(entry["shape"]), dtypes.from_name(entry["dtype"]), device)
        value.lease, value.stored_as = self._leases.lease(entry["ref"], entry["expires_in"]), name
        return value

    def store(self, values: Mapping[str, Value]) -> list[dict[str, Any]]:
        """Store distinct values under names, all or none. Gives their entries."""
        self.run(storing=(storing := Storing(values, [])))
        raise_failure(list(values.values()))
        return storing.entries

    def run(
        self, also: Sequence[Value] = (), read: Value | None = None, storing: Storing | None = None
    ) -> tuple[Array | None, list[Value]]:
        """Run and keep every pending value that a tensor holds. Gives what was read, and those values.

        If that fails, any of them may be why. So they are shelved: each runs only once something needs it.
        """
        self.check_process()
        with self._running:
            if self.is_closed:
                raise ConnectionFailedError("this tensor's connection is closed; read it before the `with` block ends")
            if read is not None and (local := read.local) is not None:  # another thread has just read it
                return local, []
            self._recorded = self._snapshot_bytes = 0
            holders = [self._holders.popleft() for _ in range(len(self._holders))]
            watched = [self._watched.popleft() for _ in range(len(self._watched))]
            try:
                held = [value for value in (*also, *_values(holders)) if not value.is_abstract]
                if self._shelved:
                    held += self._needed_from_shelf(Plan(held, read, watched, storing))
                return self.sender.run(held, read, watched, storing), held
            except BaseException:
                self._shelved += holders
                raise

    def _read_in_pieces(self, value: Value) -> Array:
        with self._running:
            self.run([value])
            raise_failure([value])
            found = chunks.download(self.sender.run, value)
        if isinstance(found, Value):
            raise_failure([found])
        assert not isinstance(found, Value)
        return found

    def _needed_from_shelf(self, plan: Plan) -> list[Value]:
        """What the plan makes or uploads anyway is worth keeping."""
        self._shelved = [holder for holder in self._shelved if any(map(_is_pending, _values([holder])))]
        steps = set(plan.fresh)
        return [value for value in _values(self._shelved) if value.node in steps or value.name in plan.inputs]

    def check_process(self) -> None:
        if self.is_forked:
            raise ForkError(
                "this tensor belongs to the parent process; read it with numpy() before the fork, "
                "and make new tensors in the child"
            )

    def close(self) -> None:
        if not (self.is_closed or self.is_forked):
            if any(node.scope and node.scope.is_open for node in list(self._watched)):  # its block ends after this
                with contextlib.suppress(TensordError):
                    self.run()
            self.is_closed = True
            self._leases.close()


def _values(holders: Iterable[weakref.ref[Any]]) -> list[Value]:
    return [tensor._value for holder in holders if (tensor := holder()) is not None]


def _is_pending(value: Value) -> bool:
    is_here_for_good = value.is_client_only and value.local is not None
    return value.lease is None and value.error is None and not (is_here_for_good or value.is_abstract)


def raise_failure(values: Sequence[Value]) -> None:
    for value in values:
        if value.error is not None:
            raise_again(value.error)


def _disown() -> None:
    for session in _sessions:
        session.is_forked = True
        session.connection.reclaim_memory = None  # what the child drops, the parent may still hold
        session.writing = session._running = threading.RLock()  # a thread that held one is not in the child


@atexit.register
def _close_all() -> None:
    for session in list(_sessions):
        session.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)
