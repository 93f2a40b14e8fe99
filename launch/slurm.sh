#!/usr/bin/env bash
# Submits a run to Slurm, with one process on each node that drives all of that node's GPUs.
#
#   launch/slurm.sh [--print] NODES GPUS_PER_NODE [more sbatch flags] -- --config=FILE --workdir=DIR [more flags]
#
# The checkout and the workdir must be on a file system that all nodes see. HF_TOKEN reaches the job through
# the environment alone. A preempted job is queued again, and resumes. The model and the questions are
# downloaded before the job is submitted, unless DRLLM_FETCH=0.
set -euo pipefail
# shellcheck source=launch/env.sh
source "$(dirname "$0")/env.sh"

if [[ ${1:-} == --print ]]; then
  DRLLM_PRINT=1
  shift
fi
[[ ${1:-} =~ ^[1-9][0-9]*$ && ${2:-} =~ ^[1-9][0-9]*$ ]] || usage 4
nodes=$1 gpus=$2
shift 2
options=(--job-name=drllm --nodes="$nodes" --ntasks-per-node=1 --gpus-per-node="$gpus" --export=ALL)
options+=(--requeue --open-mode=append)
while (($#)) && [[ $1 != -- ]]; do
  options+=("$1")
  shift
done
(($# >= 2)) || usage 4
shift

# Done once, here: compute nodes would race for one .venv and one cache, and often have no network.
DRLLM_DEVICE=${DRLLM_DEVICE:-cuda}
install_for "$@"
if [[ ${DRLLM_FETCH:-1} != 0 ]]; then
  run env JAX_PLATFORMS=cpu "$venv/bin/python" -m drllm_jax.main --fetch "$@" ||
    { echo "No job was submitted. If only the nodes can reach these files, set DRLLM_FETCH=0." >&2 && exit 1; }
fi
((nodes == 1)) || set -- --distributed "$@"
# Under Slurm, JAX gives each process one GPU unless it is told of more.
task=(env "JAX_LOCAL_DEVICE_IDS=$(seq -s, 0 $((gpus - 1)) | sed 's/,$//')" "$venv/bin/python" -m drllm_jax.main "$@")
# From Slurm 22.05, srun does not inherit --cpus-per-task. The variable expands in the job.
# shellcheck disable=SC2016
srun='srun --kill-on-bad-exit=1 ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"}'
script=$(printf '#!/usr/bin/env bash\nexec %s' "$srun" && printf ' %q' "${task[@]}")
run sbatch "${options[@]}" <<<"$script"
[[ -z ${DRLLM_PRINT:-} ]] || printf '%s\n' "$script"
