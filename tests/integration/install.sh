#!/bin/sh
# Installs whichever of the integration tests' programs are not in .tools/ or on PATH. All but Chromium go there.
set -eu

root="$(cd "$(dirname "$0")/../.." && pwd)"
PATH="$root/.tools/bin:$PATH"

runs() { "$@" >/dev/null 2>&1; }

need_micromamba() {
    runs micromamba --version && return
    echo "The integration tests need $*. Put that on PATH, or install micromamba and run this again." >&2
    exit 1
}

need_apt() {
    runs apt-get --version || { echo "The integration tests need $1. Put it on PATH, and run this again." >&2; exit 1; }
    [ "$(id -u)" -ne 0 ] || apt-get update -qq
}

set --
runs initdb --version || set -- "$@" postgresql
runs weed version || set -- "$@" seaweedfs
runs docker-compose version || set -- "$@" docker-compose
runs grpcurl -version || set -- "$@" grpcurl
runs prometheus --version || set -- "$@" prometheus
if [ $# -gt 0 ]; then
    need_micromamba "$@"
    mkdir -p "$root/.tools/conda-meta" # marks the folder as an environment, whatever else it holds
    touch "$root/.tools/conda-meta/history"
    micromamba install --yes --quiet --prefix "$root/.tools" --override-channels --channel conda-forge "$@"
fi

# conda-forge's Prometheus lacks promtool. Debian's is only unpacked, as installing it would start a service.
if ! runs promtool --version; then
    need_apt promtool
    scratch="$(mktemp -d)"
    trap 'rm -rf "$scratch"' EXIT
    (cd "$scratch" && { runs apt-get download promtool || apt-get download -qq prometheus; } && dpkg-deb -x ./*.deb .)
    install -D "$scratch/usr/bin/promtool" "$root/.tools/bin/promtool"
fi

if ! runs chromium --version; then
    need_apt chromium
    [ "$(id -u)" -eq 0 ] || { echo "The console's tests need Chromium: sudo apt-get install chromium" >&2; exit 1; }
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends chromium fonts-liberation >/dev/null
fi

if ! runs perf_analyzer --version; then
    need_micromamba perf_analyzer
    sh "$root/tests/open_inference/install_perf_analyzer.sh"
fi
