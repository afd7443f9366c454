"""Mutations that keep an input well formed. JSON is parsed in C, where coverage gives the fuzzer no guidance."""

import copy
import json

_EDGES = [2**bits + step for bits in (7, 8, 15, 16, 31, 32, 53, 56, 63, 64) for step in (-1, 0, 1)]
_VALUES = [
    *[None, True, False, 0, 1, 2, 3, -1, -2, 32, 33, 64, 65, 0.5, -0.0, 2.0, 1e-320, 65520.0, 3.5e38, 1e308, 10**400],
    *[float("nan"), float("inf"), "", "NaN", "-Infinity", "\0", "\ud800", "\N{SUPERSCRIPT TWO}", "x" * 300],
    *[[], {}, [[]], [0], [None], [1, 2], [[1, 2], [3, 4]], [0, 2**56], [1] * 33, [1] * 64, [1] * 65],
]


def json_mutator(documents, words):
    """Replace, add, drop or nest one value, with material from the documents and the words."""
    slots = [slot for document in documents for slot in _slots([json.loads(document)])]
    parts = [holder[key] for holder, key in slots]
    fields = [(key, holder[key]) for holder, key in slots if isinstance(key, str)]

    def mutate(text, chance):
        try:
            root = [json.loads(text)]
            holder, key = chance.choice(_slots(root))
            edge = chance.choice(_EDGES) * chance.choice((1, -1))
            new = copy.deepcopy(chance.choice(chance.choice([_VALUES, _VALUES, parts, words, [edge]])))
            old, action = holder[key], chance.randrange(8)
            if action == 0 and holder is not root:
                del holder[key]
            elif action == 1:
                for _ in range(chance.choice((1, 1, 1, 2, 32, 63, 64))):
                    holder[key] = [holder[key]]
            elif action < 5 and isinstance(old, dict):
                name, value = chance.choice(fields)
                old[name if action < 4 else chance.choice(words)] = copy.deepcopy(value) if action == 2 else new
            elif action < 4 and isinstance(old, list):
                old.insert(chance.randint(0, len(old)), chance.choice([new, *old]))
            else:
                holder[key] = new
            return json.dumps(root[0], separators=(",", ":")).encode()
        except (ValueError, RecursionError):
            return None

    return mutate


def _slots(root):
    """Each value, as what holds it and its key there."""
    slots, holders = [], [root]
    for holder in holders:
        for key in holder if isinstance(holder, dict) else range(len(holder)):
            slots.append((holder, key))
            holders += [holder[key]] * isinstance(holder[key], list | dict)
    return slots
