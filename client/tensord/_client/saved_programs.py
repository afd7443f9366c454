"""The programs that a service keeps under names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import TYPE_CHECKING, Any

from tensord._arrays.conversion import as_dtype
from tensord._arrays.lists import SEQUENCES, first_tensor
from tensord._http import calls
from tensord._http.calls import Modes, Reply
from tensord._http.resources import Named, conditions
from tensord._lazy import export, scopes
from tensord._lazy.session import Session
from tensord._lazy.tensor import RemoteTensor, check_same_service, uploaded
from tensord.spec import dtypes, wire
from tensord.spec.errors import InvalidArgumentError, error_prefix, show
from tensord.spec.names import validate_name
from tensord.spec.tensor import Tensor
from tensord.spec.wire import safetensors

if TYPE_CHECKING:
    from tensord._http.connections import Connection


@dataclass(frozen=True)
class SavedProgram:
    """A saved program, as it was when it was looked up. A call runs the version that its name has then.

    `inputs` and `outputs` have each one's `dtype` and `shape`. `tensors` names the stored tensors that it uses.
    """

    name: str
    inputs: dict[str, dict[str, Any]]
    outputs: dict[str, dict[str, Any]]
    guards: list[str]
    tensors: list[str]
    device: str
    etag: str
    modified: datetime
    _owner: "SavedPrograms" = field(repr=False, compare=False)

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        """Run it in one request. One result comes back as a NumPy array, and several as a named tuple of them."""
        given = dict(zip(self.inputs, inputs, strict=False))
        if len(given) < len(inputs) or given.keys() & named.keys():
            raise InvalidArgumentError(f"{self.name}: it takes {', '.join(self.inputs) or 'no input'}, each once")
        return calls.results(self.request(given | named))

    def request(self, inputs: Mapping[str, Any], *, device: str | None = None, modes: Modes = ()) -> Reply:
        """Like a call, on another device or with modes, and with the whole reply. A tensor stays on the service."""
        session, scope = self._owner._session(), scopes.current()
        arrays, refs, held = {}, {}, []
        for name, x in inputs.items():
            with error_prefix(self.name), error_prefix(name):
                dtype = dtypes.from_name(self.inputs[name]["dtype"]) if name in self.inputs else None
                if isinstance(x, SEQUENCES) and first_tensor(x) is not None:
                    x = uploaded(x, session.device(device or self.device))
                if isinstance(x, RemoteTensor):
                    check_same_service(session.device("cpu"), x.device)
                    held.append(value := x._current_value())
                    session.sync([value])
                    if value.lease is not None:
                        refs[name] = {"ref": value.lease.ref, "device": device or self.device}
                        continue
                arrays[name] = as_dtype(x, dtype, "the program's input")
        fields = {"inputs": refs, "device": device, "disable": scope.disable if scope else None}
        body = safetensors.encode(arrays, calls.to_json({**fields, "modes": calls.stack(modes, scope)}))
        return calls.decode_reply(session.connection.send(calls.Request(self._owner._path(self.name), body)), scope)


class SavedPrograms(Named, Mapping[str, SavedProgram]):
    """`service.programs`: the tenant's saved programs, which outlive the connection and a restart."""

    _kind, _noun = "programs", "saved program"

    def __init__(self, connection: "Connection", session: Callable[[], Session]) -> None:
        super().__init__(connection)
        self._session = session

    def __getitem__(self, name: str) -> SavedProgram:
        with self._looking_up(name):
            return self._program(calls.decode_json(self._send(calls.json_request(self._path(name)))))

    def save(
        self,
        name: str,
        function: Callable[..., Any],
        /,
        *placeholders: Tensor,
        if_match: str | None = None,
        overwrite: bool = True,
    ) -> SavedProgram:
        """Call the function on the placeholders, and save what it does to them. It is durable when this returns.

        The function gives a tensor, or a tuple or dict of them. A tensor from `service.tensors` is used by its name;
        any other goes into the program with its present values. `if_match` and `overwrite` are as for `tensors.put`.
        """
        validate_name(name, self._noun)
        headers = conditions(if_match, overwrite)
        with error_prefix(show(name)):
            traced, body = export.trace(self._session(), function, placeholders)
        with traced.locating():
            return self._program(self._put(name, body, wire.SAFETENSORS, headers))

    def _program(self, entry: Mapping[str, Any]) -> SavedProgram:
        plain = [entry[own] for own in ("name", "inputs", "outputs", "guards", "tensors", "device", "etag")]
        return SavedProgram(*plain, datetime.fromisoformat(entry["modified"]), self)  # type: ignore[call-arg]
