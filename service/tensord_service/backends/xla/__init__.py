"""The `xla` device: ops build nodes, and XLA runs them as one computation."""
