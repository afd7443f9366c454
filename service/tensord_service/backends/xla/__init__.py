"""The `xla` backend. Ops add nodes to a lazy graph, which XLA compiles and runs as one computation."""
