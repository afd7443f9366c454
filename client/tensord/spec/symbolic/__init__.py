"""Symbolic integers and booleans. Only `_sympy` imports SymPy, and only a symbol imports that."""
