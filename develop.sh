#!/usr/bin/env bash
# Builds the launcher in place, and links this checkout into the Python environment.
# Usage: [PYTHON=python3] ./develop.sh [--no-link] [EXTRA ...]
set -euo pipefail
python=$(realpath --no-symlinks "$(command -v "${PYTHON:-python3}" || echo "${PYTHON:-python3}")")
cd "$(dirname "$0")"

link=true
if [[ ${1-} == --no-link ]]; then
    link=false
    shift
fi

"$python" -m build_support.prepare "$@"
"$python" setup.py --quiet build_ext --inplace

is_linked() {
    "$python" -I -c '
import importlib.util, os, sys
spec = importlib.util.find_spec("deep_gemm")
sys.exit(not (spec and spec.origin and os.path.samefile(spec.origin, "deep_gemm/__init__.py")))'
}
if $link && ! is_linked; then
    "$python" -m pip install --quiet --no-build-isolation --no-deps --no-index --editable .
fi
echo "Built deep_gemm in $PWD for $python"
