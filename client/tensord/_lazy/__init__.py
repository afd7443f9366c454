"""The SDK's lazy tensors. Ops are recorded as a graph, and one request runs them when a value is needed.

A caller holds a `RemoteTensor` (tensor.py), which points to an immutable `Value` (graph.py). `Recorder` adds a step to
the graph for each op, `Session` decides when the pending steps run, and `Sender` sends them as a `Batch`. A value is
called resident when the service keeps it. The service then names it by a ref, an id whose lease the client must renew.
"""
