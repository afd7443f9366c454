"""What outlives a request: leased tensors, named tensors, saved programs and idempotency records."""
