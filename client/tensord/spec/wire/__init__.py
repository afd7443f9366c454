"""The formats in which tensors travel."""

JSON = "application/json"
SAFETENSORS = "application/x-safetensors"
NPY = "application/x-npy"
CSV = "text/csv"
PROBLEM = "application/problem+json"

BODY_PARTS_HEADER = b"tensord-body-parts"  # the body lists the refs of the real body's parts
