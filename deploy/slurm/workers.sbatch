#!/bin/bash
# Workers that join a running broker, and follow it to another host after a requeue.
#
#     sbatch --array=1-8 deploy/slurm/workers.sbatch FOLDER [FLAGS OF rollpool worker]...
#
# FOLDER is the one given to train.sbatch. The workers drain a minute before the time limit, and
# when the broker's address has been gone for WAIT_S seconds.
#
#SBATCH --job-name=rollpool-workers
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=USR1@60
set -eu

if (($# < 1)); then
    echo "usage: sbatch workers.sbatch FOLDER [FLAGS]..." >&2
    exit 2
fi
pool=$(realpath -m -- "$1")
shift
wait_s=${WAIT_S:-600}

# Listing the folder refreshes NFS's view of it.
broker_is_there() { ls "$pool" &>/dev/null && [ -e "$pool/address" ] && seen_at=$SECONDS; }

waited_enough() {
    ((SECONDS - seen_at >= wait_s)) || return
    echo "there has been no broker at $pool/address for $wait_s s" >&2
}

seen_at=$SECONDS
until broker_is_there; do
    if waited_enough; then exit 1; fi
    sleep 1
done

cpus=${SLURM_CPUS_PER_TASK:-1}
srun --cpus-per-task="$cpus" --kill-on-bad-exit=0 --wait=0 env ROLLPOOL_KEY="$pool/worker.key" \
    rollpool worker --broker "file://$pool/address" --workers "1:$cpus" "$@" &
workers=$!
trap 'wait; exit 143' TERM # Slurm signals the workers too. This waits for them to drain.

while kill -0 "$workers" 2>/dev/null; do
    if ! broker_is_there && waited_enough; then
        kill -USR1 "$workers" 2>/dev/null || true # On TERM, srun would kill them.
        break
    fi
    sleep 2
done
wait "$workers"
