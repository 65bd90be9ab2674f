#!/bin/bash
#SBATCH --job-name=step-budget
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#
# Trains over as many jobs as it takes:  sbatch examples/slurm.sbatch --max_steps=1000000
# The trainer asks Slurm when each job ends, so it needs no --time_budget.

mkdir -p runs
model_dir="runs/slurm-$SLURM_JOB_ID"
for flag; do
  case $flag in
    *model_dir=*://* | -*model_dir) echo "Expected --model_dir=FOLDER, and no URL." >&2; exit 1 ;;
    -*model_dir=*) model_dir=${flag#*=} ;;
  esac
done
starts="runs/slurm-$SLURM_JOB_ID.starts"

# A fault may pass, but a job that is killed for memory, or has a mistake in its code, gets no
# further than the last one. So at most five jobs in a row start from the same saved step.
grep -s '"saved_step": [0-9]' "$model_dir/summary.json" >> "$starts" || echo none >> "$starts"
if [ "$(tail -n 6 "$starts" | grep -cxF "$(tail -n 1 "$starts")")" = 6 ]; then
  echo "Five jobs in a row have saved no new step, so the run is not started again." >&2
  rm "$starts"
  exit 1
fi

# This shell must outlive a signal. The trainer gets its own, because srun makes it a job step.
trap : TERM USR1
srun step-budget --task=text --model_dir="$model_dir" "$@"
status=$?

case $status in
  0 | 3 | 76) ;; # Finished, diverged or paused.
  # Without `Incomplete`, this would bring back a job that was cancelled.
  *) scontrol requeue Incomplete "$SLURM_JOB_ID" ;;
esac
exit "$status"
