"""The dispatcher, which routes each op to a kernel as PyTorch's does, with its keys, tables and mode stack."""
