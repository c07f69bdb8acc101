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

run=job-$SLURM_JOB_ID
port=$((20000 + SLURM_JOB_ID % 10000)) # Another job may share the node.
max_idle_s=900
# A node's name need not be in DNS, but Slurm itself reaches the node at its NodeAddr.
host=$(scontrol show node "$SLURMD_NODENAME" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
export no_grpc_proxy=$host,localhost # Otherwise workers would call the learner through https_proxy.

corral learner config.yaml --listen "0.0.0.0:$port" --results-dir results --run-id "$run" \
    --auto-resume --torch-device cuda &
learner=$!
# In Slurm 22.05 and 23.02, srun does not inherit --cpus-per-task. With the next two flags, one
# worker that fails does not end the others.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=0 --wait=0 \
    corral worker --learner "$host:$port" --env build/Game.x86_64 --num-envs 8 --no-graphics &
workers=$!

is_running() { kill -0 "$1" 2>/dev/null; }
has_workers() { corral workers "results/$run" --json 2>/dev/null | grep -q '"players"'; }

ending=
trap 'ending=out-of-time' USR1 # five minutes before the time limit
trap 'ending=cancelled' TERM   # or pre-empted, and then Slurm queues the job again by itself
worked_s=$SECONDS
started_s=$SECONDS
while [ -z "$ending" ] && is_running $learner; do
    sleep 1
    if ((SECONDS - worked_s > 60 && SECONDS % 30 == 0)) && has_workers; then worked_s=$SECONDS; fi
    if ! is_running $workers && ! wait $workers || ((SECONDS - worked_s > max_idle_s)); then
        ending=${ending:-no-workers}
    fi
done
# A job that has not trained would only fail again.
if [ "$ending" = out-of-time ] && ((worked_s == started_s)) && ! has_workers; then
    ending=no-workers
fi

kill -TERM $learner 2>/dev/null
while is_running $learner; do wait $learner; done # A trapped signal ends a wait early.
wait $learner
status=$?
# srun would turn a SIGTERM into SIGKILL. scancel passes it on, so that the players close in order.
if is_running $workers; then scancel --signal=TERM "$SLURM_JOB_ID"; fi
wait $workers

case $ending in
out-of-time) scontrol requeue "$SLURM_JOB_ID" ;;
no-workers)
    # srun also fails at the end of a finished run, if any one worker has failed along the way.
    if ((status == 128 + 15)); then
        echo "The job ends, because no worker is connected. Their errors are above." >&2
        status=1
    fi
    ;;
esac
exit $status
