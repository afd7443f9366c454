"""The SDK's tensors: ops are recorded, and one request runs them when a value is needed."""
