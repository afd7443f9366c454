name: tensord

services:
  tensord:
    build:
      context: ..
    # The service has no authentication, so it is published on loopback alone.
    ports:
      - "127.0.0.1:8470:8470"
    volumes:
      - data:/data
    restart: unless-stopped

volumes:
  data:
