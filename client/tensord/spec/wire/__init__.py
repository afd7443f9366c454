"""The formats in which tensors travel."""

JSON = "application/json"
SAFETENSORS = "application/x-safetensors"
NPY = "application/x-npy"
CSV = "text/csv"
PROBLEM = "application/problem+json"
