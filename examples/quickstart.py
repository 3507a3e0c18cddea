"""What `make run` does: serve ResNet-50, classify some photos through gRPC, and stop."""

import re
import subprocess
import sys
from importlib.resources import files

CNNREG = [sys.executable, "-m", "cnnreg"]

photos = sys.argv[1:] or [str(files("skimage") / "data" / "chelsea.png")]
serve = [*CNNREG, "serve", "resnet50", "--listen", "127.0.0.1:0"]  # exports it, the first time
with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as server:
    try:
        greeting = server.stdout.readline()
        if not (address := re.search(r"127\.0\.0\.1:\d+", greeting)):
            sys.exit(server.wait())
        print(greeting, end="", flush=True)
        sys.exit(subprocess.call([*CNNREG, "classify", "resnet50", *photos, "--server", address[0]]))
    finally:
        server.terminate()
