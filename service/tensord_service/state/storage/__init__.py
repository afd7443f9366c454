"""Storage on disk: a safetensors file for each named tensor, and an SQLite index that also holds saved programs."""
