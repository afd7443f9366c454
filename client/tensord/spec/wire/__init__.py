"""The formats in which tensors are sent, and their media types."""

JSON = "application/json"
SAFETENSORS = "application/x-safetensors"
NPY = "application/x-npy"
CSV = "text/csv"
PROBLEM = "application/problem+json"

# When a large body is sent in parts, this header is `upload` on each part, and `join` on the request that uses them.
BODY_PARTS_HEADER = b"tensord-body-parts"
