"""A request for an op, a run or an explanation, as far as its program. Nothing is run.

An input is a line with the route and the query, a letter for the format, and the body.
"""

import json
from urllib.parse import quote

import numpy as np

from tensord.spec import dtypes, wire
from tensord.spec.errors import NotFoundError
from tensord.spec.ops import OPS, find_op
from tensord.spec.program import AbstractInput, Ref
from tensord.spec.symbolic.guards import Guards
from tensord.spec.symbolic.values import algebra
from tensord.spec.tables.options import Budget
from tensord.spec.tensor import TensorType
from tensord_service.api.codecs.op_requests import decode_call
from tensord_service.api.codecs.programs import parse_program, read_program
from tensord_service.api.codecs.symbols import BoundSymbols, FreeSymbols
from tests.fuzz.mutations import json_mutator
from tests.fuzz.targets import npy, safetensors

algebra()  # imports it while atheris instruments

_FORMATS = {b"j": wire.JSON, b"s": wire.SAFETENSORS, b"t": wire.SAFETENSORS, b"n": wire.NPY, b"c": wire.CSV}
_SYMBOLS = {"run": BoundSymbols, "explain": FreeSymbols}
_STEPS = [
    {"op": "getitem", "args": {"x": "x", "key": ["...", {"slice": ["N // 2", None, -1]}, None, [0]]}, "out": ["y"]},
    {"op": "add", "args": {"x1": "y", "x2": {"size": "N"}}, "out": "z", "modes": ["trace"], "disable": "all"},
    {"op": "nonzero", "args": {"x": "z"}, "out": ["at"], "symbols": ["K"]},
    {"op": "concat", "args": {"arrays": ["two", [1], {"ref": "r"}]}, "out": ["c"]},
]
_INPUTS = {
    "x": {"dtype": "int8", "shape": ["N", 2], "data": [1, 2, 3, 4], "device": "cpu", "requires_grad": False},
    "held": {"ref": "r", "dtype": "float32", "shape": ["N", "N + 1"]},
    "two": 2,
    "i": {"complex": [0, "NaN"]},
}
_RUN = {"inputs": _INPUTS, "steps": _STEPS, "fetch": ["y"], "keep": ["z"], "release": ["r"], "store": {"c": "a/b"}}
_RUN |= {"device": "cpu", "modes": [{"name": "autocast", "id": "a", "dtype": "float16"}]}
_DESCRIBED = {"dtype": "bool", "shape": ["B", "2*B"], "strides": [1, "B"], "storage_offset": "B", "masked": True}
_REQUESTS = [
    ("run", "j", _RUN),
    ("explain", "j", _RUN),
    ("explain", "j", {"inputs": {"x": _DESCRIBED}, "steps": _STEPS[:1]}),
    ("run", "t", {"inputs": {"x": {"shape": ["N"], "requires_grad": True}}, "steps": _STEPS[:1]}),
    ("concat", "t", {"arrays": ["a.0", "a.0"]}),
    ("cumsum?dim=0&reverse=true&dtype=float32&mode=trace&disable=all", "j", {"x": {"ref": "r"}}),
    (f"sum?axis=0,1&mode={quote(json.dumps({'name': 'profile'}))}&arg.keepdims=1", "j", {"x": [[1]]}),
    *[(name, "j", op.example) for name, op in OPS.items()],
]
SEEDS = [f"{target}\n{letter}{json.dumps(body)}".encode() for target, letter, body in _REQUESTS]
SEEDS += [b"cummin?dim=0\nn" + npy.SEEDS[3], b"cummin\ns" + safetensors.SEEDS[3]]
SEEDS += [b"stack\nn" + npy.SEEDS[-1], b"negative\nn" + npy.SEEDS[-2]]  # empty, and 0-d
SEEDS += [b"cummax?columns=a,b&header=true&skip=0&decimal=.&delimiter=,\nca,b\n1,2\n"]
_ARGUMENTS = sorted({name for op in OPS.values() for name in op.parameter_types})
_OPTIONS = [*_ARGUMENTS, "mode", "disable", "columns", "header", "skip", "decimal", "delimiter", "arg.dim", "arg.mode"]
WORDS = [*_OPTIONS, *dtypes.BY_NAME, "N", "N > 1", "2**64", "N // 0", "...", "ref", "size", "slice", "complex", "-0"]

_mutate_json = json_mutator([json.dumps(body) for _, _, body in _REQUESTS], WORDS)
_PROGRAMS = SEEDS[:4]


def mutate(data, chance):
    """Change the op, add to the query, or change the JSON. Most seeds are ops, so programs are chosen separately."""
    target, _, rest = (chance.choice(_PROGRAMS) if chance.random() < 0.1 else data).partition(b"\n")
    if (action := chance.randrange(10)) == 0:
        target = b"?".join([chance.choice([*OPS, *_SYMBOLS]).encode(), *target.split(b"?")[1:]])
    elif action == 1:
        op = OPS.get(target.partition(b"?")[0].decode(errors="replace"))
        name = chance.choice(chance.choice([_OPTIONS, list(op.parameter_types) if op else _OPTIONS]))
        value = quote((_mutate_json(b"0", chance) or b"").strip(chance.choice([b"", b'"[]'])))
        target += f"{'&' if b'?' in target else '?'}{name}={value}".encode()
    else:
        mutate_body = {b"n": npy.mutate, b"s": safetensors.mutate}.get(rest[:1], _mutate_json)
        rest = rest[:1] + (mutate_body(rest[1:], chance) or rest[1:])
    return target + b"\n" + rest


def _resident(ref):
    if ref != "r":
        raise NotFoundError("there is no such ref")
    return TensorType((2, 3), dtypes.float32)


def _beside_a_tensor(name, rest):
    entry = {"dtype": "I8", "shape": [2], "data_offsets": [0, 2]}
    return json.dumps({name: entry, "__metadata__": {"tensord": rest.decode(errors="replace")}}).encode() + b"\0\1\2"


def check(data):
    target, _, rest = data.partition(b"\n")
    route, _, query = target.partition(b"?")
    route, letter, body = route.decode(errors="replace"), rest[:1], rest[1:]
    if letter == b"t":  # the JSON goes in the metadata
        body = _beside_a_tensor("x" if route in _SYMBOLS else "a.0", body)
    media = _FORMATS.get(letter, wire.JSON)
    body = memoryview({wire.SAFETENSORS: safetensors.framed, wire.NPY: npy.framed}.get(media, bytes)(body))
    if route in _SYMBOLS:
        with Guards().collecting():
            program = read_program(*parse_program(media, body), _SYMBOLS[route](_resident))
    else:
        program = decode_call(find_op(route), query, media, None, body, Budget(1 << 24, "the limit")).program

    assert type(program.device) is str
    for source in program.inputs.values():
        assert isinstance(source, Ref) or source.dtype in dtypes.NAMES
        assert isinstance(source, np.ndarray | Ref) or (route == "explain" and isinstance(source, AbstractInput))
    for step in program.steps:
        assert step.args.keys() == step.op.parameter_types.keys()
        assert all(type(name) is str for name in step.op.operands(step.args, str))
