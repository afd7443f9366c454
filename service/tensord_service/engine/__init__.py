"""The engine: it plans a program, waits for its admission, interprets it, and commits its effects."""
