#!/bin/bash
# One task for each GPU. Submit it from the checkout: sbatch examples/train.sbatch train_gan.py DATA --cfg auto
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# Five minutes before the time limit, signal the ranks. They save and exit, and the requeued job resumes.
trap 'warned=1; scancel --signal=USR1 "$SLURM_JOB_ID"' USR1

srun --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_PER_TASK" .venv/bin/python "$@" &
wait $! || wait $! # the signal interrupts the first wait
status=$?
if [ -n "${warned:-}" ] && [ $status -eq 0 ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
