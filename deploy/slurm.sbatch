#!/bin/bash
# The learner on the first node and a worker on every node, with no Ray. Submit it from the folder
# of config.yaml, with corral's environment active. That folder and your home must be shared: the
# workers find the run's token in ~/.config/corral. Only the first node's GPU is used.
#SBATCH --job-name=corral
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --gpus-per-node=1
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

port=$((20000 + SLURM_JOB_ID % 10000)) # Another job may share the node.

corral learner config.yaml --listen "0.0.0.0:$port" --run-id "job-$SLURM_JOB_ID" --auto-resume &
learner=$!
srun corral worker --learner "$SLURMD_NODENAME:$port" \
    --env build/Game.x86_64 --num-envs 8 --no-graphics &
workers=$!

# Five minutes before the time is up: save, and queue again. When preempted or cancelled: only save.
is_out_of_time=false
trap 'is_out_of_time=true; kill -TERM $learner' USR1
trap 'kill -TERM $learner' TERM
while kill -0 $learner 2>/dev/null; do wait $learner; done # A trapped signal ends a wait early.
wait $learner
status=$?

kill -TERM $workers 2>/dev/null
wait $workers
if $is_out_of_time; then scontrol requeue "$SLURM_JOB_ID"; fi
exit $status
