#!/bin/sh
# Compiles the tests of this folder for a described H100, then for a described TPU v5e.
# Usage: run.sh PYTHON [pytest arguments], where PYTHON has both the CUDA plugin and libtpu.
set -u

python=$(command -v "${1:?usage: run.sh PYTHON [pytest arguments]}") || {
    echo "run.sh: cannot find $1" >&2
    exit 2
}
case $python in /*) ;; *) python=$PWD/$python ;; esac
shift
cd "$(dirname "$0")/../.." || exit 2
set -- -m pytest --confcutdir=tests/accelerators -o testpaths=tests/accelerators "$@"
status=0

echo "== H100"
JAX_PLATFORMS=cpu JAXOPS_TEST_CHIP=h100 "$python" "$@" || status=$?

if ! "$python" -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("libtpu"))'; then
    echo "== TPU: SKIPPED, because libtpu is not installed"
    exit $status
fi
# libtpu may ask a cloud metadata server about its host, so it gets a process with no network.
if ! unshare -n true 2>/dev/null; then
    echo "== TPU: SKIPPED, because 'unshare -n' is refused here (it needs Linux and root)"
    exit $status
fi
echo "== TPU v5e"
scratch=$(mktemp -d) || exit 2
trap 'rm -rf "$scratch"' EXIT
unshare -n env -i PATH=/usr/bin:/bin HOME="$scratch" TMPDIR="$scratch" TPU_LOG_DIR="$scratch" \
    JAX_PLATFORMS=cpu JAXOPS_TEST_CHIP=tpu TPU_SKIP_MDS_QUERY=1 TPU_ACCELERATOR_TYPE=v5litepod-4 \
    TPU_WORKER_HOSTNAMES=localhost TPU_WORKER_ID=0 NO_GCE_CHECK=true \
    ENABLE_RUNTIME_UPTIME_TELEMETRY=0 ALLOW_MULTIPLE_LIBTPU_LOAD=1 \
    "$python" "$@" || status=$?
exit $status
