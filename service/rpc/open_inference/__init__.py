"""The Open Inference (KServe v2) gRPC protocol, as Triton's clients speak it."""

from cnnreg.service.rpc.open_inference.api import NAME, add_to, public_file

__all__ = ["NAME", "add_to", "public_file"]
