"""Prints the path of a graph's rewritten form, if it has one, and removes it on reading a line."""

import sys
import tempfile
from pathlib import Path

from cnnreg.service.inference.rewriting import rewrite

with tempfile.TemporaryDirectory(prefix="cnnreg-") as folder:
    if rewrite(Path(sys.argv[1]), rewritten := Path(folder, "graph.onnx")):
        print(rewritten, flush=True)
        sys.stdin.readline()  # which also ends if the parent dies
