#!/bin/bash
# A broker, workers on every node, and a trainer, in one allocation.
#
#     sbatch deploy/slurm/train.sbatch FOLDER COMMAND...
#
# FOLDER must be shared by all nodes. COMMAND runs on the first, with ROLLPOOL_KEY set, and finds
# the broker at file://FOLDER/address. The job ends with its exit status.
#
#SBATCH --job-name=rollpool
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --requeue
#SBATCH --open-mode=append
set -eu

if (($# < 2)); then
    echo "usage: sbatch train.sbatch FOLDER COMMAND..." >&2
    exit 2
fi
(umask 077 && mkdir -p -- "$1")
pool=$(realpath -- "$1")
shift

# A requeued job finds its keys and its journal as it left them.
export ROLLPOOL_KEY="$pool/pool.key"
[ -e "$ROLLPOOL_KEY" ] || rollpool keygen "$ROLLPOOL_KEY"
[ -e "$pool/worker.key" ] || rollpool keygen "$pool/worker.key" --worker-of "$ROLLPOOL_KEY"

# Starts the broker again if it is killed. One that exits has said why.
keep_broker() {
    trap 'kill "$!" 2>/dev/null; wait; exit' TERM
    while true; do
        rollpool broker --bind tcp://0.0.0.0:0 --address-file "$pool/address" \
            --state "$pool/state" &
        wait "$!" && return || (($? > 128)) || return
        sleep 1
    done
}

finish() {
    # srun passes USR1 on, and the workers drain. On TERM it would kill them.
    if [ -n "$workers" ] && kill -USR1 "$workers" 2>/dev/null; then wait "$workers" || true; fi
    kill "$broker" 2>/dev/null || true
    wait
}

keep_broker &
broker=$! workers=
trap finish EXIT
trap 'exit 143' TERM # Slurm signals the trainer too. This waits for it to save its work.
until rollpool status --broker "file://$pool/address" &>/dev/null; do
    kill -0 "$broker" 2>/dev/null || exit 1
done

cpus=${SLURM_CPUS_PER_TASK:-1}
srun --overlap --nodes="$SLURM_JOB_NUM_NODES" --ntasks="$SLURM_JOB_NUM_NODES" \
    --ntasks-per-node=1 --cpus-per-task="$cpus" --kill-on-bad-exit=0 --wait=0 \
    env ROLLPOOL_KEY="$pool/worker.key" \
    rollpool worker --broker "file://$pool/address" --workers "1:$cpus" &
workers=$!

"$@"
