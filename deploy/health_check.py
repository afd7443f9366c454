"""The image's health check: it exits with 0 if the service in this container is ready."""

import http.client
import os
import ssl
import sys

host, setting = os.environ["TENSORD_HOST"], os.environ["TENSORD_PORT"]
port = 8470 if "://" in setting else int(setting)  # Kubernetes may set it to tcp://..., which tensord ignores
host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)

# Not urllib, which would go through a proxy that the environment names.
connection = http.client.HTTPConnection(host, port, timeout=5)
if os.environ.get("TENSORD_TLS_CERT"):
    # Skip verification: the certificate is for the public name, not this address, and no secret is sent.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    connection = http.client.HTTPSConnection(host, port, timeout=5, context=context)

try:
    connection.request("GET", "/readyz")
    reply = connection.getresponse()
except (OSError, http.client.HTTPException) as error:
    sys.exit(f"no answer from {host}, port {port}: {error}")
if reply.status != 200:
    sys.exit(f"/readyz gave {reply.status}: {reply.read().decode()}")
