"""A supervised worker process for each active tenant.

| module | runs in | job |
| --- | --- | --- |
| `executor`, `handle`, `execution` | the API process | manage all the workers, one worker, and one request |
| `fork_server` | a process of its own | starts workers, and ends them when the API process has gone |
| `worker` | a worker | runs tasks on an engine |
| `channel`, `shared_memory` | both | messages, and the buffers that they point to |
"""
