"""Reading and writing tables, for the command line and the service.

pyarrow is slow to import, so code outside this package imports only `options` and `overflow` until it has a table.
"""
