"""The formats in which tensors travel."""

JSON = "application/json"
SAFETENSORS = "application/x-safetensors"
NPY = "application/x-npy"
CSV = "text/csv"
PROBLEM = "application/problem+json"

BODY_PARTS_HEADER = b"tensord-body-parts"  # `upload` on each part of a large body, and `join` on the request itself
