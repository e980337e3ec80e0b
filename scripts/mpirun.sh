#!/bin/bash
# mpirun, such that Ctrl-C or SIGTERM lets the job save. Alone, it sends SIGKILL after a second.
#
#   scripts/mpirun.sh -n 16 python train.py --config=rn50_8gpu

RN50_JOB_SECRET=${RN50_JOB_SECRET:-$(head -c 24 /dev/urandom | base64)}
export RN50_JOB_SECRET

# In a session of its own, it gets no signal from the terminal. It passes SIGUSR1 on, and waits.
setsid mpirun --bind-to none -x RN50_JOB_SECRET "$@" &
job=$!
trap 'kill -USR1 "$job"' INT TERM HUP USR1
while kill -0 "$job" 2>/dev/null; do wait "$job"; done # A signal cuts a wait short.
wait "$job"
