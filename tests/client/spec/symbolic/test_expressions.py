"""Symbolic integers and their parser. Python's own evaluation of the same text is the reference."""

import itertools
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensord as td
from tensord.spec.symbolic.guards import Guards, decide, guard
from tensord.spec.symbolic.parser import evaluate
from tensord.spec.symbolic.values import symbol
from tests.support.expressions import python

POINTS = [dict(zip("ABC", point, strict=True)) for point in itertools.product([0, 1, 2, 3, 7, 50], repeat=3)]


def _joined(pattern, *parts):
    return st.builds(pattern.format, *parts)


def _comparisons(sizes):
    return _joined("{} {} {}", sizes, st.sampled_from(["==", "!=", "<", "<=", ">", ">="]), sizes)


LEAVES = st.sampled_from(["A", "B", "C", "A", "B", "0", "1", "1", "2", "3", "8"])
SIZES = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        _joined("({} {} {})", inner, st.sampled_from(["+", "-", "-", "*", "//", "%"]), inner),
        _joined("{} {} {}", inner, st.sampled_from(["+", "-", "*"]), inner),
        _joined("({}) {} {}", inner, st.sampled_from(["//", "%"]), st.sampled_from(["2", "3", "-2", "max(A, 1)"])),
        _joined("{}({}, {})", st.sampled_from(["min", "max"]), inner, inner),
        _joined("({})", _comparisons(inner)),
        _joined("-({})**2", inner),
    ),
    max_leaves=8,
)
TRUTHS = st.recursive(
    _comparisons(SIZES) | _comparisons(LEAVES) | _joined("{} <= {} < {}", LEAVES, SIZES, LEAVES),
    lambda inner: _joined("({} {} {})", inner, st.sampled_from(["and", "or"]), inner) | _joined("not {}", inner),
    max_leaves=5,
)


@settings(max_examples=4 * settings().max_examples)
@given(SIZES | TRUTHS, TRUTHS)
def test_simplifying_and_printing_keep_the_value_wherever_the_guards_hold(text, assumed):
    guards, expected = Guards(), python(text)
    try:
        with guards.collecting():
            found = evaluate(text, symbol)
            if type(condition := evaluate(assumed, symbol)) is not bool:
                guard(condition)
        holds = python(" and ".join(f"({each})" for each in guards.to_strings()) or "1")
    except td.InvalidArgumentError:
        assert all(expected(point) is None or not python(assumed)(point) for point in POINTS)
        return
    printed, simplified, wanted = python(found), python(guards.simplified(found)), python(assumed)
    for point in POINTS:
        if expected(point) is not None:
            assert printed(point) == expected(point), (found, point)
            if wanted(point) is not None and condition is not False:
                assert bool(holds(point)) == wanted(point), (guards.to_strings(), point)
                assert not wanted(point) or simplified(point) == expected(point), point
    for point in [point for point in POINTS[::17] if expected(point) is not None]:
        assert evaluate(text, point.get) == expected(point)
        assert type(found) is bool or evaluate(str(found), point.get, max_length=1e9) == expected(point)


@pytest.mark.parametrize(
    ("text", "simplest"),
    [
        ("W*B*3*H", "3*B*H*W"),
        ("(A + 1)**2 - A*A", "2*A + 1"),
        ("(6*A*B + 6*B) // (2*A + 2)", "3*B"),
        ("(4*A + 5) // 2", "2*A + 2"),
        ("max(max(A - 1, 0) - 1, 0)", "max(A - 2, 0)"),
        ("min(A // 2 + 1, A + 1)", "(A//2) + 1"),
        ("min(T, 1024) == T", "T <= 1024"),
        ("A*B == 0", "A == 0 or B == 0"),
        ("A == 0 or A == 1", "A <= 1"),
        ("A == 1 and (B == 1 or A == 3)", "A == 1 and B == 1"),
        ("A - min(A, 1) == max(A - 1, 0)", "True"),
        ("5 % max(A, 1) <= A", "True"),
        ("2*A == 2*B + 1", "False"),
    ],
)
def test_what_shape_rules_make_comes_out_simple(text, simplest):
    assert str(evaluate(text, symbol)) == simplest


@pytest.mark.parametrize(
    ("text", "error", "words"),
    [
        ("", td.InvalidArgumentError, "it has nothing"),
        ("A +", td.InvalidArgumentError, "it has nothing"),
        ("(A", td.InvalidArgumentError, "where ) belongs"),
        ("A / 2", td.InvalidArgumentError, "divide with //"),
        ("1.5", td.InvalidArgumentError, "'.'"),
        ("A // (B - B)", td.InvalidArgumentError, "divides by 0"),
        ("A and B", td.InvalidArgumentError, "take comparisons"),
        ("2**A", td.InvalidArgumentError, "a power is a number"),
        ("min(A)", td.InvalidArgumentError, "two sizes"),
        ("__import__('os')", td.InvalidArgumentError, "'__import__' where a number"),
        ("A.real", td.InvalidArgumentError, "'.'"),
        ("lambda", td.InvalidArgumentError, "cannot name a symbol"),
        ("é", td.InvalidArgumentError, "cannot name a symbol"),
        ("²", td.InvalidArgumentError, "where a number"),
        ("9" * 4000, td.TooLargeError, "2^256"),
        ("(9**64)**64", td.TooLargeError, "2^256"),
        ("A+" * 3000 + "A", td.TooLargeError, "4096 characters"),
        ("(" * 1000 + "A" + ")" * 1000, td.TooLargeError, "nested"),
        ("-" * 1000 + "A", td.TooLargeError, "nested"),
        ("(A + B + C + D + E)**64", td.TooLargeError, "128 terms"),
        ("((A**64)**64)**64", td.TooLargeError, "4000 parts"),
        ("A" + "*B//3" * 100, td.TooLargeError, "40 deep"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_expression_is_refused_with_its_cause(text, error, words):
    with pytest.raises(error) as caught:
        evaluate(text, symbol)
    assert words in str(caught.value)


@pytest.mark.parametrize("use", [bool, int, float, range, lambda n: n / 2, lambda n: n * 0.5, lambda n: max(n, 2)])
def test_what_needs_a_value_says_so(use):
    with pytest.raises(td.InvalidArgumentError, match=r"is symbolic, and .* needs its value"):
        use(symbol("N"))


def test_numpys_integers_are_operands_and_a_constant_is_plain_again():
    n = symbol("N")
    assert (np.int64(2) * n + 3 - n * np.uint8(2), n >= 0, bool(n + 1)) == (3, True, True)


def test_a_branch_takes_the_side_of_large_sizes_and_guards_it():
    guards, n = Guards(), symbol("N")
    with guards.collecting():
        assert (decide(n == 1), decide(n > 0)) == (False, True)
        with pytest.raises(td.InvalidArgumentError, match="needs N == 1, but the program already needs N >= 2"):
            guard(n == 1)
    assert (guards.to_strings(), guards.simplified(n > 1)) == (["N >= 2"], True)


def test_sizes_may_be_keys():
    n = symbol("n")
    assert len({n - 1, n - 2, n - 2, -n, -2 * n, (n - 1) // 3, (n - 2) // 3}) == 6


def test_plain_integers_never_import_sympy():
    code = """
import sys, tensord as td
with td.embedded():
    x = td.placeholder("x", (4, 6))
    assert td.explain(td.softmax(x[1:].reshape("2*3", -1))).peak_bytes
    assert td.grad(lambda x: td.pad(x, 1).var())(td.ones(3)).tolist()
assert "sympy" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)
