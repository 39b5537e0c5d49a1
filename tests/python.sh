#!/bin/bash
# Prints the path of a Python of the given version, such as 3.12. If the machine has none, it
# installs one from conda-forge into build/.
set -euo pipefail
version=${1:?usage: python.sh VERSION}
own=$(cd "$(dirname "$0")/.." && pwd)/build/python$version
for candidate in "python$version" "$(pyenv root 2>/dev/null)/versions/$version".*/bin/python "$own/bin/python"; do
    "$candidate" -c "" 2>/dev/null && command -v "$candidate" && exit
done
if ! command -v micromamba > /dev/null; then
    echo "python.sh: install Python $version, or micromamba to fetch it" >&2
    exit 1
fi
micromamba create -q -y -p "$own" -c conda-forge "python=$version" >&2
echo "$own/bin/python"
