# Plain `up` starts one service. The profiles are cluster, gpu and metrics: see docs/operating/deployment.md.
name: tensord

x-unprivileged: &unprivileged
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-cpu-image: &cpu-image
  <<: *unprivileged
  build: {context: .., target: cpu}
  init: true # or a SIGTERM would be lost while the process starts

x-once: &once
  <<: *cpu-image
  network_mode: none
  healthcheck: {disable: true}

# The scheduler and the workers serve no HTTP. The API's /readyz reports on them.
x-node: &node
  <<: *cpu-image
  environment:
    TENSORD_SCHEDULER: ${TENSORD_SCHEDULER:-}
    TENSORD_CLUSTER_TLS: /tls
  volumes: ["tls:/tls:ro"]
  networks: [cluster]
  depends_on:
    certs: {condition: service_completed_successfully}
  healthcheck: {disable: true}
  restart: unless-stopped

x-worker: &worker
  <<: *node
  command: [tensord, worker, --host, 0.0.0.0]
  # Without a limit, each of several workers would count the machine's memory as its own.
  mem_limit: ${WORKER_MEMORY:-4g}
  stop_grace_period: 1m

services:
  tensord:
    <<: *cpu-image
    env_file:
      - {path: settings.env, required: false}
    environment:
      TENSORD_SCHEDULER: ${TENSORD_SCHEDULER:-}
      TENSORD_CLUSTER_TLS: ${TENSORD_SCHEDULER:+/tls}
    # Keys travel in the clear without TLS, so the default is loopback.
    ports: ["${API_ADDRESS:-127.0.0.1:8470}:8470"]
    volumes: ["data:/data", "tls:/tls:ro"]
    networks: [default, cluster]
    depends_on:
      certs: {condition: service_completed_successfully, required: false}
    stop_grace_period: 5m10s # a little more than --shutdown-seconds
    restart: unless-stopped

  certs:
    <<: *once
    profiles: [cluster, gpu]
    # A profile cannot change the API's settings. So fail here, rather than start workers that it would never use.
    command:
      - sh
      - -ec
      - |
        : "$${TENSORD_SCHEDULER:?a cluster needs TENSORD_SCHEDULER=scheduler:8786 in deploy/.env}"
        tensord certs /tls
    environment:
      TENSORD_SCHEDULER: ${TENSORD_SCHEDULER:-}
    volumes: ["tls:/tls"]

  scheduler:
    <<: *node
    profiles: [cluster, gpu]
    command: [tensord, scheduler, --host, scheduler, --port, "8786"]

  worker:
    <<: *worker
    profiles: [cluster]
    scale: 2

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    build: {context: .., target: cuda}
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

  metrics-key:
    <<: *once
    profiles: [metrics]
    # Prometheus has a user of its own, so the file is readable by all. No other container mounts its volume.
    command:
      - sh
      - -ec
      - |
        umask 022
        tensord keys revoke prometheus 2>/dev/null || true
        tensord keys add prometheus > /metrics-key/key
    volumes: ["data:/data", "metrics-key:/metrics-key"]

  prometheus:
    <<: *unprivileged
    profiles: [metrics]
    image: ${PROMETHEUS_IMAGE:-prom/prometheus:v3.5.0}
    command: [--config.file=/config/prometheus.yml, --storage.tsdb.path=/prometheus]
    ports: ["${PROMETHEUS_ADDRESS:-127.0.0.1:9090}:9090"]
    volumes: ["./prometheus.yml:/config/prometheus.yml:ro", "metrics-key:/metrics-key:ro", "prometheus:/prometheus"]
    depends_on:
      metrics-key: {condition: service_completed_successfully}
    restart: unless-stopped

networks:
  # Dask runs whatever reaches its ports. This network has no route in or out, and each peer needs a certificate too.
  cluster: {internal: true}

volumes:
  data:
  tls:
  metrics-key:
  prometheus:
