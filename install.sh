#!/usr/bin/env bash
# Builds a wheel into dist/, and installs it.
# Usage: [PYTHON=python3] ./install.sh [EXTRA ...]
set -euo pipefail
python=$(realpath --no-symlinks "$(command -v "${PYTHON:-python3}" || echo "${PYTHON:-python3}")")
cd "$(dirname "$0")"

"$python" -m build_support.prepare "$@"

# dist/ may hold older wheels, so the new one is made in a folder of its own.
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
"$python" -m pip wheel --no-build-isolation --no-deps --no-index --wheel-dir "$scratch" .
"$python" -m pip install --force-reinstall --no-deps --no-index "$scratch"/*.whl
mkdir -p dist
mv --verbose "$scratch"/*.whl dist/
echo "Installed deep_gemm for $python. Import it from outside $PWD, where the source folder would hide it"
