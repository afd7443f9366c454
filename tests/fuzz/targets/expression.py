"""An expression over sizes. With numbers it is what Python makes of it, and with symbols it prints as its equal."""

import contextlib
import re
import zlib

from tensord.spec.errors import TensordError
from tensord.spec.symbolic.guards import Guards
from tensord.spec.symbolic.parser import evaluate
from tensord.spec.symbolic.values import algebra, symbol

algebra()  # imports it while atheris instruments

SEEDS = [
    b"N + 1",
    b"(H + 2*1 - 3)//2 + 1",
    b"-N**2 % 7 - +M",
    b"max(N - 1, 0) * min(N, M, 3)",
    b"0 < N <= M and not (N == 2 or M != 3)",
    b"(N*M + N) // (M + 1) >= (N > 4)",
    b"min(N, 5) // 2 // -3 % (M + 2) == 0",
]
_SIGNS = ["+", "-", "*", "//", "%", "**", "==", "!=", "<", "<=", ">", ">=", " and ", " or "]
_ATOMS = ["N", "M", "H", "N", "M", "0", "1", "2", "3", "-1", "64", "2**64"]
WORDS = [*_SIGNS, *_ATOMS, "not ", "min(", "max(", "(", ")", ",", "True", "_"]
_FORMS = ["({0}{sign}{1})", "({1}{sign}{0})", "{0}{sign}{1}", "min({0},{1})", "max({0},{1})", "-{0}", "{1}"]


def mutate(data, chance):
    """Grow the whole expression, or one number or symbol in it."""
    text = data.decode(errors="replace")
    spans = [found.span() for found in re.finditer(r"\b(?:[A-Z]|\d+)\b|\([^()]*\)", text)]
    begin, end = chance.choice([*spans, (0, len(text))])
    other = chance.choice(_ATOMS if chance.random() < 0.8 else [text[slice(*span)] for span in spans] or _ATOMS)
    grown = chance.choice(_FORMS).format(text[begin:end], other, sign=chance.choice(_SIGNS))
    return (text[:begin] + grown + text[end:]).encode()


def _python(text, names):
    """Only for text that our parser has accepted."""
    text = re.sub(r"\b0+(?=[0-9])", "", re.sub(r"\s+", " ", text))
    text = re.sub(r"\b([0-9]+)(?=[a-z])", r"\1 ", text)
    return eval(text.strip(), {"__builtins__": {"min": min, "max": max}}, names)  # noqa: S307


def check(data):
    text, guards, answer = data.decode(errors="replace"), Guards(), None
    with contextlib.suppress(TensordError), guards.collecting():
        answer = evaluate(text, symbol)
    names = {name for name in re.findall(r"[A-Za-z_][A-Za-z0-9_]*", text) if name not in ("min", "max")}
    for sizes in ([2, 3, 5, 17, 1000], [0, 1, 2], [0, 1, 4, 63, 64]):
        values = {name: sizes[zlib.crc32(data + name.encode()) % len(sizes)] for name in names}
        number = evaluate(text, values.__getitem__)
        assert number == _python(text, values)
        if answer is not None:
            assert _python(str(answer), values) == number
            assert all(_python(condition, values) for condition in guards.to_strings())
            assert _python(str(guards.simplified(answer)), values) == number
