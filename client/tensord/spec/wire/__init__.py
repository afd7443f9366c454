"""The formats in which tensors are sent, and their media types."""

JSON = "application/json"
SAFETENSORS = "application/x-safetensors"
NPY = "application/x-npy"
CSV = "text/csv"
GZIPPED_CSV = "application/gzip"
PARQUET = "application/vnd.apache.parquet"
ARROW_FILE = "application/vnd.apache.arrow.file"
ARROW_STREAM = "application/vnd.apache.arrow.stream"
XLSX = "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet"
JSON_LINES = "application/jsonl"
PROBLEM = "application/problem+json"

TEXT_TABLES = (CSV, GZIPPED_CSV, JSON_LINES)
TYPED_TABLES = (PARQUET, ARROW_FILE, ARROW_STREAM)
TABLES = (*TEXT_TABLES, *TYPED_TABLES, XLSX)  # the formats of tables that are read
WRITTEN_TABLES = (CSV, *TYPED_TABLES)

# When a large body is sent in parts, this header is `upload` on each part, and `join` on the request that uses them.
BODY_PARTS_HEADER = b"tensord-body-parts"
