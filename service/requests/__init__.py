"""The request layer: typed operations on an ensemble, between the adapters and the engine.

`local` runs them in this process. A server's front ends run them through a `gateway`, over a `link` to each
device's process. Nothing here knows of gRPC.
"""
