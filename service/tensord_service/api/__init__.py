"""The HTTP interface. A request passes through `middleware`, one of the `routes`, `transport` and `codecs`.

Each of those imports only the later ones. `app.py` puts them together.
"""
