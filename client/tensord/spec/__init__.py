"""What the client and the service agree on: dtypes, sizes, errors, op definitions, programs and wire formats.

Internal to tensord. The public surface is `tensord.__all__`.
"""
