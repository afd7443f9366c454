"""The client's HTTP layer: requests, connections, retries and the transport. It knows nothing of lazy tensors."""
