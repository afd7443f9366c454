name: tensord

services:
  tensord:
    build:
      context: ..
    # Keys travel in the clear without TLS, so it is published on loopback alone.
    ports:
      - "127.0.0.1:8470:8470"
    volumes:
      - data:/data
    stop_grace_period: 5m
    restart: unless-stopped

volumes:
  data:
