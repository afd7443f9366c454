"""The definitions that the client and the service share: dtypes, sizes, errors, ops, programs and wire formats.

This package is internal to tensord. The public names are those in `tensord.__all__`.
"""
