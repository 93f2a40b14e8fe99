# shellcheck shell=bash
# Sourced by the other scripts: makes .venv, and installs the project into it when setup.cfg has changed.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${DRLLM_VENV:-$root/.venv}

# accelerator: cpu, cuda or tpu, from local device files alone. DRLLM_DEVICE overrides it.
accelerator() {
  if [[ -n ${DRLLM_DEVICE:-} ]]; then
    echo "$DRLLM_DEVICE"
  elif nvidia-smi -L 2>/dev/null | grep -q GPU; then
    echo cuda
  # Google's PCI vendor also makes network cards, so a TPU needs its device file as well.
  elif [[ -e /dev/accel0 || -e /dev/vfio/0 ]] && grep -qs 0x1ae0 /sys/bus/pci/devices/*/vendor; then
    echo tpu
  else
    echo cpu
  fi
}

# run COMMAND...: runs it, or with DRLLM_PRINT=1 prints it.
run() {
  if [[ -n ${DRLLM_PRINT:-} ]]; then
    printf '%q ' "$@"
    echo
  else
    "$@"
  fi
}

# usage LINES: ends with those lines of the calling script's opening comment.
usage() {
  sed -n "$1s/^# */usage: /p" "$0" >&2
  exit 2
}

# install_for FLAG...: installs what a run with these flags needs.
install_for() {
  if [[ "$*" == *gs://* ]]; then install gcs; else install; fi
}

# install EXTRA...: the device's build of JAX comes on top.
install() {
  local device extras stamp
  device=$(accelerator)
  case $device in
    cpu) ;;
    cuda | tpu) set -- "$@" "$device" ;;
    *) echo "error: DRLLM_DEVICE must be cpu, cuda or tpu" >&2 && return 2 ;;
  esac
  extras=$(IFS=, && echo "$*")
  stamp=$venv/installed-$({ cat "$root/setup.cfg" && echo "$root $extras"; } | cksum | cut -d' ' -f1)
  [[ -e $stamp && -z ${DRLLM_PRINT:-} ]] && return
  [[ -x $venv/bin/pip ]] || run "${PYTHON:-python3}" -m venv "$venv"
  echo "Installing drllm_jax${extras:+[$extras]} into $venv" >&2
  run "$venv/bin/python" -m pip install --quiet --editable "$root${extras:+[$extras]}"
  [[ -n ${DRLLM_PRINT:-} ]] || touch "$stamp"
}
