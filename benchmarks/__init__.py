"""Speed and memory, beside the peers, in one run. `scripts/benchmark` runs it."""
