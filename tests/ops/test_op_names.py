"""No source compares an op's name or family with strings. It reads a tag, compares the op, or registers a rule."""

import ast
import re
from pathlib import Path

import pytest

from tensord.spec.ops import OPS

ROOT = Path(__file__).parents[2]
_SHORT_NAMES = {name.rpartition(".")[2] for name in OPS}
_OF_AN_OP = re.compile(r"(.*\.)?op\.name|.*\.family")
_MAY_BE_OF_AN_OP = re.compile(r"(.*\.)?op|(self\.)?name")  # if it is compared with nothing but names of ops


def _strings(node, constants):
    """The strings of a literal, or of a module's tuple or set. A dict is a table of rules, and has none."""
    match node:
        case ast.Constant(str(text)):
            return [text]
        case ast.Tuple(items) | ast.List(items) | ast.Set(items) | ast.Call(ast.Name("frozenset"), items):
            return [text for item in items for text in _strings(item, constants)]
        case ast.Starred(value) | ast.MatchValue(value):
            return _strings(value, constants)
        case ast.MatchOr(patterns):
            return [text for pattern in patterns for text in _strings(pattern, constants)]
        case ast.Name(name) if name in constants:
            return _strings(constants[name], {})
    return []


def _comparisons(node):
    """Yield each subject that a node compares, what it is compared with, and whether a part of it is."""
    match node:
        case ast.Compare(left, _, [right]):
            yield left, right, False
            yield right, left, False
        case ast.Match(subject, cases):
            yield from [(subject, case.pattern, False) for case in cases]
        case ast.Call(ast.Attribute(subject, "startswith" | "endswith"), [affix]):
            yield subject, affix, True


def name_comparisons(source):
    tree, lines = ast.parse(source), set()
    constants = {ast.unparse(node.targets[0]): node.value for node in tree.body if isinstance(node, ast.Assign)}
    for node in ast.walk(tree):
        for subject, other, is_part in _comparisons(node):
            if not (texts := _strings(other, constants)):
                continue
            spelled = ast.unparse(subject)
            names = {*OPS, *_SHORT_NAMES} if isinstance(subject, ast.Name) else OPS
            are_ops = all(any(text in name if is_part else text == name for name in names) for text in texts)
            are_ops &= texts != ["_"]  # An underscore marks a private or an in-place name, and not any one op.
            if _OF_AN_OP.fullmatch(spelled) or (are_ops and _MAY_BE_OF_AN_OP.fullmatch(spelled)):
                lines.add(node.lineno)
    return sorted(lines)


@pytest.mark.parametrize(
    "source",
    [
        "op.name == 'sum'",
        "'sum' != step.op.name",
        "op.family in ('scans', 'reductions')",
        "name in ('cummin', 'cummax')",
        "name.startswith('arg')",
        "_WIDE = frozenset({'softmax'}); op.name in _WIDE",
        "match op.name:\n case 'real' | 'imag': pass",
    ],
)
def test_the_check_finds_a_comparison(source):
    assert name_comparisons(source) == [1]


@pytest.mark.parametrize(
    "source",
    ["Tag.SCAN in op.tags", "op.function is getitem", "RULES = {'sum': add}; op.name in RULES", "name == 'cpu'"],
)
def test_the_check_allows_tags_identity_and_tables_of_rules(source):
    assert not name_comparisons(source)


def test_no_source_compares_an_ops_name_or_family_with_strings():
    paths = [path for package in ("client", "service") for path in sorted((ROOT / package).rglob("*.py"))]
    found = [f"{path.relative_to(ROOT)}:{line}" for path in paths for line in name_comparisons(path.read_text("utf-8"))]
    assert paths
    assert not found
