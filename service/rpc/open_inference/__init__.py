"""The Open Inference (KServe v2) protocol, as Triton's clients use it. Its REST form is in `service.http`."""

from cnnreg.service.rpc.open_inference.api import NAME, add_to, public_file

__all__ = ["NAME", "add_to", "public_file"]
