#!/bin/sh
# Installs NVIDIA's perf_analyzer as .tools/bin/perf_analyzer.
# Its wheel needs glibc 2.38, and on older systems pip takes an empty placeholder instead. So this asks for
# the real wheel, and runs it on conda-forge's glibc.
set -eu

root="$(cd "$(dirname "$0")/../.." && pwd)"
home="$root/.tools/perf_analyzer"
platform="manylinux_2_38_$(uname -m)"
sysroot="sysroot_linux-$(uname -m | sed s/x86_//)"

rm -rf "$home"
micromamba create --yes --quiet --prefix "$home" --override-channels --channel conda-forge "$sysroot=2.39" libstdcxx
python3 -m pip install --quiet --no-deps --target "$home/wheel" --platform "$platform" perf-analyzer==2.60.0

glibc="$(echo "$home"/*/sysroot/lib64)"
mkdir -p "$root/.tools/bin"
cat >"$root/.tools/bin/perf_analyzer" <<SCRIPT
#!/bin/sh
exec "$(echo "$glibc"/ld-linux-*)" --library-path "$glibc:$home/lib:/usr/lib/$(uname -m)-linux-gnu" \\
    "$home/wheel/perf_analyzer/bin/perf_analyzer" "\$@"
SCRIPT
chmod +x "$root/.tools/bin/perf_analyzer"
