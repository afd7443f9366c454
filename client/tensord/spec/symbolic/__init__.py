"""Symbolic sizes, as in PyTorch. Only `_sympy` imports SymPy, and it is not imported until a symbol is created."""
