#!/usr/bin/env bash
# Runs drllm_jax on a Cloud TPU VM or pod slice.
#
#   launch/tpu.sh [--print] create NAME ZONE ACCELERATOR_TYPE RUNTIME_VERSION [more gcloud flags]
#   launch/tpu.sh [--print] setup  NAME ZONE
#   launch/tpu.sh [--print] run    NAME ZONE --config=FILE --workdir=gs://BUCKET/DIR [more flags]
#   launch/tpu.sh [--print] stop   NAME ZONE
#   launch/tpu.sh [--print] delete NAME ZONE
#
# setup copies this checkout's tracked files to every worker and installs them. If HF_TOKEN is set, it goes
# along as a private file, so that it appears in no command line and no log. A run outlives its SSH session:
# the same command follows it again, and stop ends it.
# Remote commands are written with single quotes on purpose: they expand on the workers.
# shellcheck disable=SC2016
set -euo pipefail
# shellcheck source=launch/env.sh
source "$(dirname "$0")/env.sh"

if [[ ${1:-} == --print ]]; then
  DRLLM_PRINT=1
  shift
fi
(($# >= 3)) || usage 4,8
action=$1 name=$2 zone=$3
shift 3

tpu() { run gcloud compute tpus tpu-vm "$@" --zone="$zone"; }
on_all_workers() { tpu ssh "$name" --worker=all --command="$1"; }

case $action in
  create)
    (($# >= 2)) || usage 4,8
    tpu create "$name" --accelerator-type="$1" --version="$2" "${@:3}"
    ;;
  setup)
    parcel=$(mktemp -d)
    trap 'rm -rf "$parcel"' EXIT
    git -C "$root" ls-files -z | tar -C "$root" --null -T - -czf "$parcel/drllm_jax.tgz"
    [[ -z ${HF_TOKEN:-} ]] || (umask 077 && printf %s "$HF_TOKEN" >"$parcel/drllm_token")
    tpu scp "$parcel"/* "$name:" --worker=all
    # TPU images may carry an old Python, so uv supplies the one in .python-version.
    on_all_workers 'set -e
if [ -e drllm_token ]; then install -D -m 600 drllm_token .cache/huggingface/token; rm drllm_token; fi
mkdir -p drllm_jax && tar -C drllm_jax -xzf drllm_jax.tgz && cd drllm_jax
python3 -m pip install --quiet --target "$HOME/.drllm_uv" --upgrade uv
[ -d ".venv/lib/python$(cat .python-version)" ] || "$HOME/.drllm_uv/bin/uv" venv --clear --seed .venv
DRLLM_DEVICE=tpu launch/local.sh --install'
    ;;
  run)
    (($# >= 1)) || usage 4,8
    start="launch/detached.sh run $(date +%s)-$$ launch/local.sh --distributed$(printf ' %q' "$@")"
    on_all_workers "cd drllm_jax && DRLLM_DEVICE=tpu $start"
    ;;
  stop) on_all_workers 'drllm_jax/launch/detached.sh stop' ;;
  delete) tpu delete "$name" "$@" ;;
  *) usage 4,8 ;;
esac
