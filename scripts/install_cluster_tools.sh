#!/bin/sh
# Installs what `make test-cluster` runs on, if any is missing: Debian's or Ubuntu's packages, and
# conda-forge's MinIO in the folder that is given. Further arguments are programs to install too.
set -eu

if [ ! -x "$1/bin/minio" ]; then
  if command -v micromamba >/dev/null; then
    micromamba create --quiet --yes --prefix "$1" --channel conda-forge minio-server
  else
    echo "MinIO is missing, and installing it takes micromamba. Its tests will be skipped."
  fi
fi
shift

for program in slurmctld slurmd munged ip nft mpirun rclone fusermount3 "$@"; do
  command -v "$program" >/dev/null && continue
  if [ "$(id -u)" != 0 ] || ! command -v apt-get >/dev/null; then
    echo "$program is missing, and installing it takes root and apt-get. Its tests will be skipped."
    exit 0
  fi
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
    slurm-wlm munge iproute2 nftables openmpi-bin rclone fuse3 "$@"
  break
done
