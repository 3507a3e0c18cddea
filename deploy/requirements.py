"""Print what pyproject.toml requires, as the Dockerfile installs it before the source."""

import argparse
import re
import tomllib
from pathlib import Path

NOT_FOR_SERVING = re.compile(r"torch|matplotlib|pyarrow|scipy|onnxruntime-gpu|nvidia-|cupy-")

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("extras", nargs="*")
parser.add_argument("--cpu", action="store_true", help="only what serving on a CPU needs")
options = parser.parse_args()

project = tomllib.loads(Path("pyproject.toml").read_text("utf-8"))["project"]
extras = [line for extra in options.extras for line in project["optional-dependencies"][extra]]
lines = [*project["dependencies"], *extras]
if options.cpu:
    # ONNX Runtime's plain build then applies on every platform.
    lines = [
        re.sub(r"^(onnxruntime.*?);.*", r"\1", line) for line in lines if not NOT_FOR_SERVING.match(line)
    ]
print(*lines, sep="\n")
