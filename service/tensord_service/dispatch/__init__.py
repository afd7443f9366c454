"""Keys, tables, the mode stack, casting and the dispatcher."""
