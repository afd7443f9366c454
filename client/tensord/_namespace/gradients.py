"""`td.grad` and `td.value_and_grad`. The function runs once on the client, and the service differentiates its ops."""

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

_MAX_DEPTH = 100  # The limit on nested lists and dicts in an argument.


def grad(
    function: Callable[..., Any], /, argnums: int | Sequence[int] = 0, *, has_aux: bool = False
) -> Callable[..., Any]:
    """Return a function that computes the gradient of `function`'s scalar result.

    The gradient is with respect to the argument at `argnums`, and has its structure: a tensor, an array, a float, or
    lists, tuples and dicts of these. Several `argnums` give a tuple of gradients. With `has_aux`, `function` returns
    `(scalar, aux)`, and the new function returns `(gradient, aux)`.
    """
    run = _differentiate(function, argnums, has_aux)

    @functools.wraps(function)
    def gradient(*args: Any, **kwargs: Any) -> Any:
        result, gradients = run(args, kwargs, False)
        return (gradients, result[1]) if has_aux else gradients

    return gradient


def value_and_grad(
    function: Callable[..., Any], /, argnums: int | Sequence[int] = 0, *, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """Return a function like that of `grad`, but which returns `(function's result, gradient)`."""
    run = _differentiate(function, argnums, has_aux)

    @functools.wraps(function)
    def value_and_gradient(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        return run(args, kwargs, True)

    return value_and_gradient


def _differentiate(function: Callable[..., Any], argnums: Any, has_aux: bool) -> Callable[..., tuple[Any, Any]]:
    """Validate the options, and return a function that calls `function` and records its backward pass."""
    if not callable(function):
        raise DTypeError(f"grad: it takes a function, not a {type(function).__name__}; write td.grad(f)(x)")
    positions = list(argnums) if isinstance(argnums, list | tuple | range) else [argnums]
    if not positions or not all(type(n) is int and n >= 0 for n in positions) or len(set(positions)) < len(positions):
        raise InvalidArgumentError(f"grad: argnums is {show(argnums)}; use positions from 0 up, each once")

    def run(args: tuple[Any, ...], kwargs: dict[str, Any], wants_value: bool) -> tuple[Any, Any]:
        with error_prefix("grad"):
            if max(positions) >= len(args):
                raise InvalidArgumentError(
                    f"argnums has {max(positions)}, but {len(args)} positional arguments were given"
                )
            trees = {n: _tree_map(_check_leaf, args[n], f"argument {n}") for n in positions}
            leaves = _to_one_service(_tree_leaves(trees))

        session, tape = leaves[0].device.session, Tape()
        with session.record_to(tape):
            wrt = [_track(session, tape, leaf) for leaf in leaves]
            tracked_args = _tree_unflatten(trees, [RemoteTensor(value) for value in wrt])
            result = function(*[tracked_args.get(n, argument) for n, argument in enumerate(args)], **kwargs)
            y = _scalar_output(result, has_aux, leaves[0])

        gradients = _tree_unflatten(trees, [RemoteTensor(value) for value in _record_grad(session, tape, y, wrt)])
        if wants_value or has_aux:
            result = _tree_map(lambda x, _: _detach(session, tape, x), result if wants_value else (None, result[1]))
        session.flush_if_needed()
        return result, gradients[argnums] if isinstance(argnums, int) else tuple(gradients.values())

    return run


def _tree_map(function: Callable[[Any, str], Any], tree: Any, path: str = "", depth: int = 0) -> Any:
    """Apply a function to each leaf of nested lists, tuples and dicts, and to its path. None is not a leaf."""
    if depth > _MAX_DEPTH:
        raise TooLargeError(f"lists and dicts may be nested at most {_MAX_DEPTH} deep")
    if isinstance(tree, dict):
        new = copy.copy(tree)
        for key, item in tree.items():
            new[key] = _tree_map(function, item, f"{path}[{key!r}]", depth + 1)
        return new
    if isinstance(tree, list | tuple):
        items = [_tree_map(function, item, f"{path}[{n}]", depth + 1) for n, item in enumerate(tree)]
        return getattr(tree, "_make", type(tree))(items)
    return None if tree is None else function(tree, path)


def _tree_leaves(tree: Any) -> list[Any]:
    leaves: list[Any] = []
    _tree_map(lambda leaf, _: leaves.append(leaf), tree)
    return leaves


def _tree_unflatten(tree: Any, leaves: list[RemoteTensor]) -> Any:
    """Return the structure of `tree` with these leaves."""
    remaining = iter(leaves)
    return _tree_map(lambda *_: next(remaining), tree)


def _check_leaf(leaf: Any, path: str) -> Any:
    if not isinstance(leaf, RemoteTensor):
        with error_prefix(path):
            leaf = to_array(leaf)
    require_real(path, TensorType(leaf.shape, dtypes.native(leaf.dtype)))
    return leaf


def _to_one_service(leaves: list[Any]) -> list[RemoteTensor]:
    """Upload the leaves that are arrays to the device of the first tensor, and check that all share a service."""
    if not leaves:
        raise InvalidArgumentError("the argument holds no tensor")
    device = next((x.device for x in leaves if isinstance(x, RemoteTensor)), None) or resolve_device(None)
    tensors = [x if isinstance(x, RemoteTensor) else to_remote(x, device) for x in leaves]
    for x in tensors:
        check_same_service(device, x.device)
    return tensors


def _track(session: Session, tape: Tape, x: RemoteTensor) -> Value:
    leaf = session.emit("track", x.device, scopes.current(), x=x._current_value())
    tape.watch(leaf)
    return leaf


def _scalar_output(result: Any, has_aux: bool, like: RemoteTensor) -> Value:
    """Return the value to differentiate from the function's result."""
    with error_prefix("grad"):
        if has_aux and not (isinstance(result, list | tuple) and len(result) == 2):
            raise DTypeError(f"with has_aux the function must give a pair, not a {type(result).__name__}")
        y = result[0] if has_aux else result
        if not isinstance(y, RemoteTensor):
            advice = "a value that has been read has no gradient"
            if isinstance(y, tuple):
                advice = "set has_aux to return a pair"
            raise DTypeError(f"the function returned a {type(y).__name__}, but must return a tensor; {advice}")
        check_same_service(like.device, y.device)
    return y._current_value()


def _record_grad(session: Session, tape: Tape, y: Value, wrt: list[Value]) -> list[Value]:
    arguments = {"y": y, "wrt": tuple(wrt), "create_graph": session.is_taped(y)}
    gradients = session.record_op("grad", y.device, scopes.current(), arguments, tape.steps_to([y, *wrt]))
    for gradient, x in zip(gradients, wrt, strict=True):
        gradient.device = x.device
    return gradients


def _detach(session: Session, tape: Tape, x: Any) -> Any:
    """Detach a result from the service's tape, unless an outer `grad` needs it.

    Otherwise the tape would keep its saved tensors until the request ends.
    """
    if not isinstance(x, RemoteTensor) or x._root._value not in tape or session.is_taped(x._root._value):
        return x
    return RemoteTensor(session.emit("stop_gradient", x.device, x=x._current_value()))
