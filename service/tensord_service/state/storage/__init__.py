"""Named tensors on disk: a safetensors file for each, and an index in SQLite."""
