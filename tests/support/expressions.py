"""The reference for symbolic sizes: Python's evaluation of the same text."""

import ast


def python(text):
    """Compile an expression into a function of its symbols' values.

    The function returns None if any part divides by 0, even a part that `or` would skip.
    """
    divisions = [
        node for node in ast.walk(ast.parse(str(text))) if type(getattr(node, "op", 0)) in (ast.FloorDiv, ast.Mod)
    ]
    code = compile(f"[{', '.join([*map(ast.unparse, divisions), str(text)])}][-1]", "expression", "eval")

    def value(point):
        try:
            return eval(code, {"__builtins__": {}, "min": min, "max": max}, point)  # noqa: S307
        except ZeroDivisionError:
            return None

    return value
