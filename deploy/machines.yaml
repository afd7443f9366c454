# An override of compose.yaml, for workers on other machines. Every node must reach every other, so the scheduler and
# the workers use the host's network, and listen on this machine's address in a private network.
x-on-the-host: &on-the-host
  network_mode: host
  networks: !reset []

x-worker: &worker
  <<: *on-the-host
  command: [tensord, worker, --host, "${CLUSTER_ADDRESS:?give this machine's address in the private network}"]

services:
  scheduler:
    <<: *on-the-host
    command: [tensord, scheduler, --host, "${CLUSTER_ADDRESS}", --port, "8786"]
  worker: *worker
  gpu-worker: *worker
