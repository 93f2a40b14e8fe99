#!/usr/bin/env bash
# Runs drllm_jax on this machine, with the CPU, CUDA or TPU build of JAX.
#
#   launch/local.sh [--print | --install] --config=FILE --workdir=DIR [more flags of drllm_jax.main]
#
# --print shows the commands instead of running them. --install stops after installing.
set -euo pipefail
# shellcheck source=launch/env.sh
source "$(dirname "$0")/env.sh"

if [[ ${1:-} == --print ]]; then
  DRLLM_PRINT=1
  shift
fi
install_for "$@"
[[ ${1:-} == --install ]] && exit
# With exec, a signal sent to this script reaches the run itself.
[[ -n ${DRLLM_PRINT:-} ]] || exec "$venv/bin/python" -m drllm_jax.main "$@"
run "$venv/bin/python" -m drllm_jax.main "$@"
