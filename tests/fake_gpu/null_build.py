"""Building the empty CUDA in null.c, under the names of the libraries that it stands for. Needs cc and nm."""

import os
import re
import subprocess
import sysconfig
from pathlib import Path

SITE, SOURCE = Path(sysconfig.get_path("purelib")), Path(__file__).with_name("null.c")
LIBRARIES = ["libcuda.so.1", "libcudart.so.13", "libcublas.so.13", "libcublasLt.so.13", "libcurand.so.10"]
LIBRARIES += ["libcudnn.so.9", "libcudnn.so"]
# The wheels' headers include one that comes only with the compiler.
_EMPTY_MACROS = [
    "__device_builtin__",
    "__host__",
    "__device__",
    "__cudart_builtin__",
    "CUDARTAPI",
    "__annotate__(a)",
]
_ALIGNMENT = "#define __align__(n) __attribute__((aligned(n)))\n#define __builtin_align__(n) __align__(n)\n"


def build(folder):
    provider = SITE / "onnxruntime/capi/libonnxruntime_providers_cuda.so"
    linked = re.findall(r" U (_*(?:cu|nv)\w+)", subprocess.check_output(["nm", "-Du", provider], text=True))
    looked_up = [name.decode() for name in re.findall(rb"(?<=\0)cudnn[A-Z]\w+(?=\0)", provider.read_bytes())]
    others = {*linked, *looked_up} - set(re.findall(r"\w+", SOURCE.read_text()))
    (folder / "others.c").write_text("".join(f"int {name}() {{ return 0; }}\n" for name in sorted(others)))
    (folder / "crt").mkdir()
    (folder / "crt/host_defines.h").write_text(
        "".join(f"#define {name}\n" for name in _EMPTY_MACROS) + _ALIGNMENT
    )

    def compile_library(name, *words):
        command = ["cc", "-w", "-shared", "-fPIC", *words, "-o", name, f"-Wl,-soname,{name}"]
        subprocess.run(command, cwd=folder, check=True)

    includes = [f"-I{path}" for path in (folder, SITE / "nvidia/cu13/include", SITE / "nvidia/cudnn/include")]
    compile_library("libnull.so", *includes, SOURCE, "others.c")
    for name in LIBRARIES:
        (folder / "versions").write_text(f"{name} {{ }};\n")
        compile_library(
            name, "-xc", os.devnull, "-xnone", "-Wl,--no-as-needed,--version-script=versions", "libnull.so"
        )
