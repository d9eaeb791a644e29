#!/usr/bin/env bash
# Usage: test-install.sh PYTHON SOURCE...
# Installs each wheel, sdist or git URL into an empty environment outside the checkout, and runs it.
set -euo pipefail
python=$1
shift
smoke=$(cd "$(dirname "$0")" && pwd)/smoke.py
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
# What an earlier build left there could hide a file that the source lacks.
unset CARGO_TARGET_DIR

for source in "$@"; do
    echo "Installing $source"
    "$python" -m venv --clear "$folder"
    "$folder/bin/pip" install --quiet --disable-pip-version-check "$source"
    others=$("$folder/bin/pip" freeze --exclude fastcollate --exclude numpy)
    if [ -n "$others" ]; then
        echo "It installed more than NumPy: $others" >&2
        exit 1
    fi
    "$folder/bin/python" -I "$smoke"
done
