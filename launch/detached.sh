#!/usr/bin/env bash
# Runs a command on a TPU worker, apart from the SSH session that asks for it, and follows its output.
#
#   launch/detached.sh run REQUEST COMMAND...
#   launch/detached.sh stop
#
# gcloud repeats its command when a connection drops, so one REQUEST starts its command only once.
set -euo pipefail
# shellcheck source=launch/env.sh
source "$(dirname "$0")/env.sh"

[[ ${1:-} == stop || (${1:-} == run && $# -ge 3) ]] || usage 4,5
state=$HOME/.drllm_run
mkdir -p "$state"
exec 9>"$state/lock" # a running command inherits it, and so holds it until it ends

if [[ $1 == stop ]]; then
  flock --nonblock 9 || { kill -- "-$(cat "$state/group")" && flock 9; }
  exit
fi

request=$2
shift 2
if ! flock --nonblock 9; then
  if [[ $(cat "$state/command") != "$*" ]]; then
    echo "error: this worker is busy with another run, which launch/tpu.sh stop ends: $(cat "$state/command")" >&2
    exit 1
  fi
elif [[ $(cat "$state/request" 2>/dev/null) != "$request" ]]; then
  printf %s "$*" >"$state/command"
  echo 1 >"$state/status" # stands if the run is killed
  : >"$state/log"
  # shellcheck disable=SC2016
  PYTHONUNBUFFERED=1 setsid bash -c 'echo $$ >"$0/group"; "$@"; echo $? >"$0/status"' "$state" "$@" \
    </dev/null >>"$state/log" 2>&1 &
fi
echo "$request" >"$state/request"
exec 9>&-

flock "$state/lock" true >/dev/null 2>&1 &
tail --lines=200 --follow --sleep-interval=0.2 --pid=$! "$state/log"
exit "$(cat "$state/status")"
