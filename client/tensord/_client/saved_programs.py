"""The programs that a service stores under names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import TYPE_CHECKING, Any

from tensord._arrays.conversion import cast_input
from tensord._arrays.lists import SEQUENCES, first_tensor
from tensord._http import calls
from tensord._http.calls import Modes, Reply
from tensord._http.resources import ResourceCollection, precondition_headers
from tensord._lazy import export, scopes
from tensord._lazy.session import Session
from tensord._lazy.tensor import RemoteTensor, check_same_service, to_remote
from tensord._lazy.tracing import TracedProgram
from tensord.spec import dtypes, wire
from tensord.spec.errors import InvalidArgumentError, error_prefix, show
from tensord.spec.names import validate_name
from tensord.spec.tensor import Tensor
from tensord.spec.wire import safetensors
from tensord.spec.wire.raw import Body

if TYPE_CHECKING:
    from tensord._http.connections import Connection


@dataclass(frozen=True)
class SavedProgram:
    """A saved program, described as it was when it was looked up. A call always runs the latest version.

    `inputs` and `outputs` map names to a `dtype` and a `shape`. `tensors` names the stored tensors that it uses.
    """

    name: str
    inputs: dict[str, dict[str, Any]]
    outputs: dict[str, dict[str, Any]]
    guards: list[str]
    tensors: list[str]
    device: str
    etag: str
    modified: datetime
    _collection: "SavedPrograms" = field(repr=False, compare=False)

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        """Run the program in one request. Return one result as a NumPy array, and several as a named tuple."""
        positional = dict(zip(self.inputs, inputs, strict=False))
        if len(positional) < len(inputs) or positional.keys() & named.keys():
            raise InvalidArgumentError(f"{self.name}: it takes {', '.join(self.inputs) or 'no input'}, each once")
        return calls.unpack_outputs(self.request(positional | named))

    def request(self, inputs: Mapping[str, Any], *, device: str | None = None, modes: Modes = ()) -> Reply:
        """Run the program, optionally on another device or with modes, and return the whole reply.

        An input that is a tensor on the service is passed by ref, without a download.
        """
        session, scope = self._collection._session(), scopes.current()
        arrays, refs = {}, {}
        live_values = []  # These keep their leases alive until the request has been sent.
        for name, x in inputs.items():
            with error_prefix(self.name), error_prefix(name):
                dtype = dtypes.from_name(self.inputs[name]["dtype"]) if name in self.inputs else None
                if isinstance(x, SEQUENCES) and first_tensor(x) is not None:
                    x = to_remote(x, session.device(device or self.device))
                if isinstance(x, RemoteTensor):
                    check_same_service(session.device("cpu"), x.device)
                    x._check_implicit_read("the saved program")
                    live_values.append(value := x._current_value())
                    session.sync([value])
                    if value.lease is not None:
                        refs[name] = {"ref": value.lease.ref, "device": device or self.device}
                        continue
                arrays[name] = cast_input(x, dtype, "the program's input")

        fields = {"inputs": refs, "device": device, "disable": scope.disable if scope else None}
        body = safetensors.encode(arrays, calls.to_json({**fields, "modes": calls.mode_stack(modes, scope)}))
        request = calls.Request(self._collection._path(self.name), body)
        return calls.decode_reply(session.connection.send(request), scope)


class SavedPrograms(ResourceCollection, Mapping[str, SavedProgram]):
    """`service.programs`: the tenant's saved programs, which outlive the connection and a restart."""

    _kind, _noun = "programs", "saved program"

    def __init__(self, connection: "Connection", session: Callable[[], Session]) -> None:
        super().__init__(connection)
        self._session = session

    def __getitem__(self, name: str) -> SavedProgram:
        with self._lookup(name):
            return self._from_json(self._connection.send_json(self._path(name)))

    def save(
        self,
        name: str,
        function: Callable[..., Any],
        /,
        *placeholders: Tensor,
        if_match: str | None = None,
        overwrite: bool = True,
    ) -> SavedProgram:
        """Trace the function on the placeholders, and save the resulting program. It is durable when this returns.

        The function returns a tensor, or a tuple or dict of them. A tensor from `service.tensors` is referred to by
        name, and any other is saved as a constant. `if_match` and `overwrite` are as for `tensors.put`.
        """
        validate_name(name, self._noun)
        headers = precondition_headers(if_match, overwrite)
        with error_prefix(show(name)):
            traced, body = export.trace(self._session(), function, placeholders)
        return self._put(name, traced, body, headers)

    def _put(self, name: str, traced: TracedProgram, body: Body, headers: calls.Headers = ()) -> SavedProgram:
        with traced.annotate_errors():
            return self._from_json(self._upload("PUT", self._path(name), body, wire.SAFETENSORS, headers))

    def _from_json(self, entry: Mapping[str, Any]) -> SavedProgram:
        fields = [entry[name] for name in ("name", "inputs", "outputs", "guards", "tensors", "device", "etag")]
        return SavedProgram(*fields, datetime.fromisoformat(entry["modified"]), self)  # type: ignore[call-arg]
