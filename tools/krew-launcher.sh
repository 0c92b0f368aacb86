#!/bin/sh
# What krew installs as `kubectl gpulease`. The plugin is Python, so the first run makes an environment beside this file.
set -eu
folder=$(python3 -c 'import os, sys; print(os.path.dirname(os.path.realpath(sys.argv[1])))' "$0")
if [ ! -e "$folder/venv/installed" ]; then
    python3 -c 'import sys; sys.exit(sys.version_info < (3, 11) and "kubectl gpulease needs Python 3.11 or later")'
    echo "Installing the dependencies of kubectl gpulease (once) ..." >&2
    python3 -m venv "$folder/venv"
    "$folder/venv/bin/pip" install --quiet --no-deps --requirement "$folder/requirements.txt" "$folder"/*.whl >&2
    touch "$folder/venv/installed"
fi
exec "$folder/venv/bin/kubectl-gpulease" "$@"
