#!/bin/sh
# Installs into .tools/ whichever of the integration tests' programs are not there or on PATH.
set -eu

root="$(cd "$(dirname "$0")/../.." && pwd)"
PATH="$root/.tools/bin:$PATH"

runs() { "$@" >/dev/null 2>&1; }

need_micromamba() {
    runs micromamba --version && return
    echo "The integration tests need $*. Put that on PATH, or install micromamba and run this again." >&2
    exit 1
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

if ! runs perf_analyzer --version; then
    need_micromamba perf_analyzer
    sh "$root/tests/open_inference/install_perf_analyzer.sh"
fi
