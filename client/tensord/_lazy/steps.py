"""The steps of a request as JSON, put together from the text of their signatures."""

import itertools
from collections.abc import Collection, Iterable, Sequence

from tensord._http.calls import to_json
from tensord._lazy.graph import Node
from tensord._lazy.signatures import LITERAL, NAME
from tensord.spec.program import template_id


class StepsText:
    """`names` has what the request calls each value. `template` has zeros in place of the floats in `scalars`.

    With `renumber`, values are numbered as they appear, so that each turn of a loop has the same template.
    """

    def __init__(self, steps: Sequence[Node], inputs: Collection[str], *, renumber: bool) -> None:
        texts, mentions = [], []
        self._literals: list[int | float] = []
        for node in steps:
            text = node.signature.text()
            if node.scope is not None and node.scope.fields:
                text = f"{text[:-1]},{to_json(node.scope.fields)[1:]}"
            texts.append(text)
            self._literals += node.literals
            for operand in node.operands:
                mentions.append(operand.name)
            if len(node.out) == 1:
                mentions += node.out
            else:  # another thread's request, or an interrupted one, may have made some results and taken their names
                mentions += [f"{name}_" if name in inputs else name for name in node.out]

        distinct = dict.fromkeys([*mentions, *inputs])
        self.names = dict(zip(distinct, map(str, itertools.count()) if renumber else distinct, strict=False))
        self._text = _filled(f"[{','.join(texts)}]", NAME, map(self.names.__getitem__, mentions))
        self.scalars = [number for number in self._literals if type(number) is float]
        self.template = _filled(self._text, LITERAL, ["0.0" if type(x) is float else x for x in self._literals])
        self.template_id = template_id(self.template)

    def in_full(self) -> str:
        return _filled(self._text, LITERAL, to_json(self._literals)[1:-1].split(",")) if self.scalars else self.template


def _filled(text: str, blank: str, values: Iterable[object]) -> str:
    """Put the values in the blanks of one kind, in order."""
    return text.replace("%", "%%").replace(blank, "%s") % tuple(values)
