#!/bin/bash
# Trains under Slurm until the run is finished, through time limits, preemption and lost processes.
#
#   sbatch [SLURM OPTIONS] scripts/train.sbatch --config=configs/rn50_4gpu.py [TRAIN.PY ARGUMENTS]
#   sbatch --array=0-2 scripts/train.sbatch --config=... --sweep=optimizer.learning_rate=0.1,0.2,0.4
#   sbatch --nodes=4 --no-kill scripts/train.sbatch --config=... --min_processes=12
#
# Options given to sbatch win over those below. Ask for memory with --mem-per-cpu and for GPUs with
# --gres: Slurm does not let --mem or --gpus-per-node replace those. docs/cluster.md has more.
#
#SBATCH --job-name=rn50
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=4
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=12
#SBATCH --mem-per-cpu=1G
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append

set -u
readonly max_restarts=${RN50_MAX_RESTARTS:-3} # In a row, with no new checkpoint.
readonly all_arguments=("$@")

python=python
[[ -x .venv/bin/python ]] && python=.venv/bin/python
python=${RN50_PYTHON:-$python}

RN50_JOB_SECRET=${RN50_JOB_SECRET:-$(head -c 24 /dev/urandom | base64)}
export RN50_JOB_SECRET

say() { echo "train.sbatch: $*" >&2; }
refuse() { say "$*"; exit 2; }

# Sets `arguments` for rn50, and `workdir`, which is each array job's own.
read_arguments() {
  local config='' sweep='' values
  arguments=() workdir=''
  while (($#)); do
    case $1 in
      --config | --workdir | --sweep) set -- "$1=${2:-}" "${@:3}"; continue ;;
      --workdir=*) workdir=${1#*=} ;;
      --sweep=*) sweep=${1#*=} ;;
      --config=*) config=${1#*=}; arguments+=("$1") ;;
      *) arguments+=("$1") ;;
    esac
    shift
  done
  config=${config##*/}
  workdir=${workdir:-runs/${config%.*}}
  workdir=${workdir/#\~\//$HOME/}

  if [[ -z ${SLURM_ARRAY_TASK_ID:-} ]]; then
    [[ -z $sweep ]] || refuse "--sweep needs a job array. Give sbatch --array=0-N, one for each value."
    return
  fi
  local setting=seed=$SLURM_ARRAY_TASK_ID
  if [[ -n $sweep ]]; then
    IFS=, read -ra values <<<"${sweep#*=}"
    ((SLURM_ARRAY_TASK_ID < ${#values[@]})) ||
      refuse "--sweep has ${#values[@]} values. Give sbatch --array=0-$((${#values[@]} - 1))."
    setting=${sweep%%=*}=${values[SLURM_ARRAY_TASK_ID]}
  fi
  arguments+=("--config.$setting")
  workdir+=/${setting//\//_}
}

read_status() {
  if [[ $workdir == *://* ]]; then
    "$python" -c 'import sys; from rn50.buckets.stores import store_at
print(store_at(sys.argv[1]).read("status.json").decode())' "$workdir"
  else
    cat "$workdir/status.json"
  fi 2>/dev/null
}
status() { read_status | sed -n "s/^  \"$1\": \"\{0,1\}\([^\",]*\).*/\1/p"; }
saved_step() { status saved_step | tr -cd 0-9; }
job() { squeue --noheader --jobs="$job_id" --format="$1"; }

# Sets `code`. The tasks end each other, with a better message than srun's; --wait is for a frozen one.
train() {
  local patience=(--wait=30)
  [[ ${arguments[*]} == *--min_processes* ]] && patience=(--wait=0 --no-kill) # The rest go on.
  srun --kill-on-bad-exit=0 "${patience[@]}" --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
    "$python" -m rn50 train "${arguments[@]}" --workdir="$workdir" &
  step=$!
  local watcher=''
  if [[ ${patience[0]} == --wait=0 ]]; then end_frozen_tasks & watcher=$!; fi
  while kill -0 "$step" 2>/dev/null; do wait "$step"; done # A signal cuts a wait short.
  wait "$step"
  code=$? step=''
  [[ -z $watcher ]] || kill "$watcher" 2>/dev/null
}

# With --wait=0, srun would wait for ever for a frozen task that the others have gone on without.
end_frozen_tasks() {
  local last=$updated now still=0
  while sleep 30; do
    now=$(status updated)
    [[ $now == "$last" && $now != "$updated" ]] && ((++still)) || still=0
    last=$now
    # The job has ended, or has been silent for longer than any regrouping takes.
    [[ $(status state) == running ]] && ((still < 60)) || ((still == 0)) || break
  done
  kill -TERM "$step"
} 2>/dev/null

# A new job in place of this one, with the same resources, where the site forbids requeueing.
resubmit() {
  local gres features output options=(
    --no-requeue --dependency="afterany:$SLURM_JOB_ID" --job-name="$SLURM_JOB_NAME" --time="$(job %l)"
    --partition="$SLURM_JOB_PARTITION" --nodes="$SLURM_JOB_NUM_NODES"
    --ntasks-per-node="$SLURM_NTASKS_PER_NODE" --cpus-per-task="$SLURM_CPUS_PER_TASK"
    ${SLURM_JOB_ACCOUNT:+"--account=$SLURM_JOB_ACCOUNT"} ${SLURM_JOB_QOS:+"--qos=$SLURM_JOB_QOS"}
    ${SLURM_JOB_RESERVATION:+"--reservation=$SLURM_JOB_RESERVATION"}
    ${SLURM_MEM_PER_NODE:+"--mem=$SLURM_MEM_PER_NODE"}
    ${SLURM_MEM_PER_CPU:+"--mem-per-cpu=$SLURM_MEM_PER_CPU"}
    ${SLURM_ARRAY_TASK_ID:+"--array=$SLURM_ARRAY_TASK_ID"}
  )
  gres=$(job %b) features=$(job %f)
  [[ $gres == *gpu* ]] && options+=("--gres=${gres#gres[:/]}") || options+=(--gres=none)
  [[ $features == '(null)' ]] || options+=("--constraint=$features")
  output=$(scontrol show job "$job_id" | sed -n 's/^ *StdOut=//p') # One log, as after a requeue.
  sbatch "${options[@]}" ${output:+"--output=$output"} "$0" "${all_arguments[@]}"
}

read_arguments "$@"
job_id=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
job_id=${job_id:-$SLURM_JOB_ID}
at_start=$(saved_step)

signalled=false step='' restarts=0
trap 'signalled=true; [[ -z $step ]] || kill -USR1 "$step"' USR1 TERM

until $signalled; do
  before=$(saved_step) updated=$(status updated)
  train
  # srun exits as its worst task did, even one that was lost, and with 1 after a kill for memory.
  [[ $(status updated) != "$updated" && $(status exit_code) =~ ^(0|75)$ ]] && code=${BASH_REMATCH[0]}
  [[ $(status updated) != "$updated" && $(status state) == failed ]] && code=$(status exit_code)
  # Finished, failed for good (divergence, a full disk), or bad input: a restart would not help.
  ((code <= 2)) && exit "$code"
  # Cancelled, or preempted and requeued by Slurm itself.
  [[ $(job %T) =~ ^(COMPLETING|CANCELLED|PREEMPTED|TIMEOUT|REQUEUED|PENDING) ]] && exit 75
  [[ $(status state) == stopped && $(status updated) != "$updated" ]] && break
  $signalled && break
  [[ $(job %D) =~ ^[0-9]+$ ]] && ((BASH_REMATCH < SLURM_JOB_NUM_NODES)) && break # A node has failed.

  [[ $(saved_step) == "$before" ]] || restarts=0
  ((restarts++ < max_restarts)) || { say "Giving up after $max_restarts restarts with no progress."; exit 75; }
  say "A process was lost or stalled. Restart $restarts of $max_restarts."
done

# Only the jobs in a row that saved nothing count against the limit.
tally=${workdir/#*:\/\//runs/}/.fruitless
if [[ $(saved_step) == "$at_start" ]]; then
  mkdir -p "${tally%/*}" && echo "$job_id" >>"$tally"
  if (($(wc -l <"$tally") > max_restarts)); then
    rm "$tally"
    say "Job after job was stopped before it saved a step, so none follows. Raise --time."
    exit 75
  fi
else
  rm -f "$tally"
fi
say "Stopped. Queueing the rest of the run."
scontrol requeue "$job_id" || resubmit || exit 1
exit 75
