"""Gradients of Python functions. The function runs here, once, and its ops are differentiated on the service."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

from tensord._arrays.conversion import to_array
from tensord._client.service import resolve_device
from tensord._lazy import scopes
from tensord._lazy.graph import Value
from tensord._lazy.session import Session
from tensord._lazy.tapes import Tape
from tensord._lazy.tensor import RemoteTensor, check_same_service, to_remote
from tensord.spec import dtypes
from tensord.spec.errors import DTypeError, InvalidArgumentError, TooLargeError, error_prefix, show
from tensord.spec.ops.gradients import require_real
from tensord.spec.tensor import TensorType

_MAX_DEPTH = 100  # of lists and dicts in an argument


def grad(
    function: Callable[..., Any], /, argnums: int | Sequence[int] = 0, *, has_aux: bool = False
) -> Callable[..., Any]:
    """A function that gives the gradient of `function`'s one number, with respect to its argument at `argnums`.

    That argument may be a tensor, an array, a float, or lists, tuples and dicts of these; the gradient has the same
    structure. Several `argnums` give a tuple. With `has_aux`, `function` gives `(number, aux)`, and the new one
    `(gradient, aux)`.
    """
    run = _differentiated(function, argnums, has_aux)

    @functools.wraps(function)
    def gradient(*args: Any, **kwargs: Any) -> Any:
        result, slopes = run(args, kwargs, False)
        return (slopes, result[1]) if has_aux else slopes

    return gradient


def value_and_grad(
    function: Callable[..., Any], /, argnums: int | Sequence[int] = 0, *, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """Like `grad`, but the new function gives `(what function gave, gradient)`."""
    run = _differentiated(function, argnums, has_aux)

    @functools.wraps(function)
    def both(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        return run(args, kwargs, True)

    return both


def _differentiated(function: Callable[..., Any], argnums: Any, has_aux: bool) -> Callable[..., tuple[Any, Any]]:
    if not callable(function):
        raise DTypeError(f"grad: it takes a function, not a {type(function).__name__}; write td.grad(f)(x)")
    chosen = list(argnums) if isinstance(argnums, list | tuple | range) else [argnums]
    if not chosen or not all(type(n) is int and n >= 0 for n in chosen) or len(set(chosen)) < len(chosen):
        raise InvalidArgumentError(f"grad: argnums is {show(argnums)}; use positions from 0 up, each once")

    def run(args: tuple[Any, ...], kwargs: dict[str, Any], wants_value: bool) -> tuple[Any, Any]:
        with error_prefix("grad"):
            if max(chosen) >= len(args):
                raise InvalidArgumentError(f"argnums has {max(chosen)}, but {len(args)} arguments came by position")
            trees = {n: _mapped(_checked, args[n], f"argument {n}") for n in chosen}
            leaves = _on_one_service(_leaves(trees))
        session, tape = leaves[0].device.session, Tape()
        with session.record_to(tape):
            wrt = [_tracked(session, tape, leaf) for leaf in leaves]
            given = _rebuilt(trees, [RemoteTensor(value) for value in wrt])
            result = function(*[given.get(n, argument) for n, argument in enumerate(args)], **kwargs)
            y = _number(result, has_aux, leaves[0])
        slopes = _rebuilt(trees, [RemoteTensor(value) for value in _recorded(session, tape, y, wrt)])
        if wants_value or has_aux:
            result = _mapped(lambda x, _: _released(session, tape, x), result if wants_value else (None, result[1]))
        session.flush_if_needed()
        return result, slopes[argnums] if isinstance(argnums, int) else tuple(slopes.values())

    return run


def _mapped(function: Callable[[Any, str], Any], tree: Any, path: str = "", depth: int = 0) -> Any:
    """The same lists, tuples and dicts around other leaves. None is no leaf."""
    if depth > _MAX_DEPTH:
        raise TooLargeError(f"lists and dicts may be nested {_MAX_DEPTH} deep")
    if isinstance(tree, dict):
        new = copy.copy(tree)
        for key, item in tree.items():
            new[key] = _mapped(function, item, f"{path}[{key!r}]", depth + 1)
        return new
    if isinstance(tree, list | tuple):
        items = [_mapped(function, item, f"{path}[{n}]", depth + 1) for n, item in enumerate(tree)]
        return getattr(tree, "_make", type(tree))(items)
    return None if tree is None else function(tree, path)


def _leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    _mapped(lambda leaf, _: found.append(leaf), tree)
    return found


def _rebuilt(tree: Any, leaves: list[RemoteTensor]) -> Any:
    left = iter(leaves)
    return _mapped(lambda *_: next(left), tree)


def _checked(leaf: Any, path: str) -> Any:
    if not isinstance(leaf, RemoteTensor):
        with error_prefix(path):
            leaf = to_array(leaf)
    require_real(path, TensorType(leaf.shape, dtypes.native(leaf.dtype)))
    return leaf


def _on_one_service(leaves: list[Any]) -> list[RemoteTensor]:
    """An array goes beside the first tensor."""
    if not leaves:
        raise InvalidArgumentError("the argument holds no tensor")
    device = next((x.device for x in leaves if isinstance(x, RemoteTensor)), None) or resolve_device(None)
    tensors = [x if isinstance(x, RemoteTensor) else to_remote(x, device) for x in leaves]
    for x in tensors:
        check_same_service(device, x.device)
    return tensors


def _tracked(session: Session, tape: Tape, x: RemoteTensor) -> Value:
    leaf = session.emit("track", x.device, scopes.current(), x=x._current_value())
    tape.watch(leaf)
    return leaf


def _number(result: Any, has_aux: bool, like: RemoteTensor) -> Value:
    with error_prefix("grad"):
        if has_aux and not (isinstance(result, list | tuple) and len(result) == 2):
            raise DTypeError(f"with has_aux the function must give a pair, not a {type(result).__name__}")
        y = result[0] if has_aux else result
        if not isinstance(y, RemoteTensor):
            advice = (
                "set has_aux to give more" if isinstance(y, tuple) else "a value that has been read has no gradient"
            )
            raise DTypeError(f"the function gave a {type(y).__name__}, but must give a tensor; {advice}")
        check_same_service(like.device, y.device)
    return y._current_value()


def _recorded(session: Session, tape: Tape, y: Value, wrt: list[Value]) -> list[Value]:
    arguments = {"y": y, "wrt": tuple(wrt), "create_graph": session.is_taped(y)}
    slopes = session.record_op("grad", y.device, scopes.current(), arguments, tape.steps_to([y, *wrt]))
    for slope, x in zip(slopes, wrt, strict=True):
        slope.device = x.device
    return slopes


def _released(session: Session, tape: Tape, x: Any) -> Any:
    """Cut from the service's tape, which would hold its tensors until the request ends. An outer `grad` needs it."""
    if not isinstance(x, RemoteTensor) or x._root._value not in tape or session.is_taped(x._root._value):
        return x
    return RemoteTensor(session.emit("stop_gradient", x.device, x=x._current_value()))
