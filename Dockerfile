ARG BASE=python:3.11-slim-bookworm
FROM ${BASE}

COPY pyproject.toml constraints.txt README.md /src/
COPY client /src/client
COPY service /src/service
RUN python3 -m venv /opt/tensord \
    && /opt/tensord/bin/pip install --no-cache-dir --constraint /src/constraints.txt "/src[service]" \
    && useradd --create-home --uid 10001 tensord \
    && install -d -o tensord /data

USER tensord
ENV PATH=/opt/tensord/bin:$PATH TENSORD_HOST=0.0.0.0 TENSORD_PORT=8470 TENSORD_DATA_DIR=/data TENSORD_KEYS_FILE=/data/keys
EXPOSE 8470
HEALTHCHECK --interval=10s --start-period=60s \
    CMD ["python3", "-c", "import os, urllib.request as r; r.urlopen(f'http://127.0.0.1:{os.environ[\"TENSORD_PORT\"]}/readyz')"]
CMD ["tensord", "serve"]
