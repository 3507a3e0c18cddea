#!/bin/sh
# Installs into .tools/ whichever of the integration tests' programs are not there or on PATH.
set -eu

tools="$(cd "$(dirname "$0")/../.." && pwd)/.tools"
PATH="$tools/bin:$PATH"

missing=""
need() { "$2" "$3" >/dev/null 2>&1 || missing="$missing $1"; }
need postgresql initdb --version
need seaweedfs weed version
need docker-compose docker-compose version
need grpcurl grpcurl -version
[ -n "$missing" ] || exit 0

if ! command -v micromamba >/dev/null; then
    echo "The integration tests need:$missing. Put them on PATH, or install micromamba and run this again." >&2
    exit 1
fi
if [ -d "$tools/conda-meta" ]; then action=install; else action=create; fi
# shellcheck disable=SC2086  # one word for each package
micromamba "$action" --yes --quiet --prefix "$tools" --override-channels --channel conda-forge $missing
