"""Storage on disk: the files of named tensors, and an SQLite index that also holds saved programs."""
