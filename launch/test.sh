#!/usr/bin/env bash
# Installs what the checks need, then lints, type-checks and tests. Arguments go to pytest.
set -euo pipefail
# shellcheck source=launch/env.sh
source "$(dirname "$0")/env.sh"

install dev
cd "$root"
export PATH=$venv/bin:$PATH
ruff check .
ruff format --check .
shellcheck --external-sources launch/*.sh .ci/run
mypy
pytest --numprocesses=2 --dist=loadfile "$@"
