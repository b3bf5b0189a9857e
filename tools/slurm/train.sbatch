#!/usr/bin/env bash
# One run over several nodes, which saves and goes back into the queue when pre-empted or out of time:
#   sbatch tools/slurm/train.sbatch --config exp.jsonnet --logdir /shared/runs
# The log folder must be on a file system that every node sees.
#SBATCH --job-name=fw
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@300
set -u

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

# torchrun gives its ranks this long to finish their step and save, after passing a signal on.
# With torch 2.11 it is always 30 seconds.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=240

srun --kill-on-bad-exit=1 torchrun \
  --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="${SLURM_GPUS_ON_NODE:-1}" \
  --rdzv-backend=c10d --rdzv-id="$SLURM_JOB_ID" --rdzv-endpoint="$first_node:${FW_PORT:-29500}" \
  -m fw train "$@" &
step=$!

# USR1 is the warning before the time limit. On pre-emption Slurm itself sends TERM to the ranks,
# and requeues the job because of --requeue; so TERM only has to leave them time to save.
# Signal the step with scancel: a TERM sent to srun would make it kill its tasks outright.
requeue=no
trap 'requeue=yes; scancel --signal=TERM "$SLURM_JOB_ID.0"' USR1
trap ':' TERM

while true; do
  wait "$step"
  status=$?
  kill -0 "$step" 2>/dev/null || break  # a trapped signal ends `wait` early
done

if [ "$requeue" = yes ] && [ "$status" -ne 0 ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
