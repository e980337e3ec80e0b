#!/bin/sh
# Installs what `make test-cluster` runs on, from Debian's or Ubuntu's packages, if any is missing.
set -eu

for program in slurmctld slurmd munged ip mpirun; do
  command -v "$program" >/dev/null && continue
  if [ "$(id -u)" != 0 ] || ! command -v apt-get >/dev/null; then
    echo "$program is missing, and installing it takes root and apt-get. Its tests will be skipped."
    exit 0
  fi
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
    slurm-wlm munge iproute2 openmpi-bin
  break
done
