#!/usr/bin/env bash
# Installs what the checks need, then lints, type-checks and tests. Arguments go to pytest.
set -euo pipefail
# shellcheck source=launch/env.sh
source "$(dirname "$0")/env.sh"

# Compiling every installed module takes minutes. Python compiles those that the tests import, and must keep them.
unset PYTHONDONTWRITEBYTECODE
PIP_COMPILE=0 install dev
cd "$root"
export PATH=$venv/bin:$PATH
ruff check .
ruff format --check .
shellcheck --external-sources launch/*.sh .ci/run
mypy --num-workers=2
pytest --numprocesses=2 --dist=loadfile "$@"
