#!/bin/bash
# Installs jaxops as its users do, outside the checkout, and runs the README's first example.
# Usage: installs.sh [PYTHON]. It installs what is committed, and leaves the wheel in build/dist.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
"${1:-python3}" -m venv "$work/env"
pip="$work/env/bin/pip"
cd "$work"
awk '/^```python/ {inside = 1; next} inside && /^```/ {exit} inside' "$root/README.md" > example.py

check() { # the native library is expected to be $1, after installing the rest
    local expected=$1
    shift
    echo "== $* (native: $expected)"
    "$pip" uninstall -q -y jaxops 2>/dev/null
    "$pip" install -q --no-cache-dir "$@"
    env/bin/python -m jaxops | grep -E "^native: ($expected)"
    env/bin/python example.py
}

"$pip" install -q build
rm -rf "$root/build/dist"
env/bin/python -m build --outdir "$root/build/dist" "$root" > build.log # the sdist, then its wheel
check "baseline|avx2|avx512" "$root"/build/dist/jaxops-*-py3-none-*_*.whl
SKBUILD_CMAKE_BUILD_TYPE=Debug check "baseline|avx2|avx512" "git+file://$root" # compiles sooner
CXX=/no/compiler check absent "$root"/build/dist/jaxops-*.tar.gz
CXX=/no/compiler check absent "git+file://$root"

env/bin/python -m compileall -q env/lib/*/site-packages/jaxops
env/bin/python - <<'PYTHON'
import time

import jax, optax

start = time.process_time()
import jaxops

seconds = time.process_time() - start
print(f"import jaxops adds {seconds:.2f} s")
PYTHON
