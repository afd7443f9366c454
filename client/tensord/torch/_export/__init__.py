"""Save a module as a program, and bind a module to stored weights."""
