"""Encode the steps of a request as JSON, by joining the cached text of their signatures."""

import itertools
from collections.abc import Collection, Iterable, Sequence

from tensord._http.calls import to_json
from tensord._lazy.graph import Node
from tensord._lazy.signatures import LITERAL, NAME
from tensord._lazy.subgraphs import Subgraph
from tensord.spec.program import template_id


class EncodedSteps:
    """The JSON of a list of steps, both in full and as a template that the service can cache.

    `names` maps each value's name to its name in the request. `template` has zeros in place of the floats in `scalars`.
    With `renumber`, values are numbered as they appear, so that every iteration of a loop has the same template.
    Of a subgraph, only the steps that lead to `targets` or to a later step are included.
    """

    def __init__(
        self, steps: Sequence[Node], inputs: Collection[str], targets: Collection[str], *, renumber: bool
    ) -> None:
        texts: list[str] = []
        used_names: list[str] = []
        self._literals: list[int | float] = []
        self.nodes: list[Node] = []  # The node of each step. A subgraph's node has several.
        needed: set[str] = set()
        for node in steps:
            names = [operand.name for operand in node.operands]
            if len(node.out) == 1:
                names += node.out
            else:
                # Another thread's request, or an interrupted one, may have computed some results, which are now inputs.
                names += [f"{name}_" if name in inputs else name for name in node.out]

            if type(node.signature) is Subgraph:
                is_needed: tuple[bool, ...] = (True,)
                if len(node.out) > 1:
                    needed = needed or {operand.name for step in steps for operand in step.operands}.union(targets)
                    is_needed = tuple([name in needed or node.needs_report for name in node.out])
                node_texts, name_positions, literal_positions = node.signature.encoding(is_needed)
                used_names += map(names.__getitem__, name_positions)
                if literal_positions:
                    self._literals += map(node.literals.__getitem__, literal_positions)
            else:
                node_texts = [node.signature.text()]
                used_names += names
                self._literals += node.literals

            if node.scope is not None and node.scope.fields:
                node_texts = [f"{text[:-1]},{to_json(node.scope.fields)[1:]}" for text in node_texts]
            texts += node_texts
            self.nodes += [node] * len(node_texts)

        distinct = dict.fromkeys([*used_names, *inputs])
        self.names = dict(zip(distinct, map(str, itertools.count()) if renumber else distinct, strict=False))
        self._text = _fill_markers(f"[{','.join(texts)}]", NAME, map(self.names.__getitem__, used_names))
        self.scalars = [number for number in self._literals if type(number) is float]
        self.template = _fill_markers(self._text, LITERAL, ["0.0" if type(x) is float else x for x in self._literals])
        self.template_id = template_id(self.template)

    def in_full(self) -> str:
        """Return the JSON of the steps with their real scalars."""
        return (
            _fill_markers(self._text, LITERAL, to_json(self._literals)[1:-1].split(","))
            if self.scalars
            else self.template
        )


def _fill_markers(text: str, marker: str, values: Iterable[object]) -> str:
    """Replace each occurrence of a marker with the next value."""
    return text.replace("%", "%%").replace(marker, "%s") % tuple(values)
