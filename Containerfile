# rn50 for hosts with NVIDIA GPUs. CUDA comes as Python wheels, so a host needs only its driver.
#
#   podman build --tag=rn50 .        # Or: docker build --file=Containerfile --tag=rn50 .
#
# BASE is any Debian or Ubuntu with Python 3.11 to 3.13. For other cards, EXTRAS takes cuda13 or
# cuda-legacy in place of cuda.
ARG BASE=docker.io/library/debian:bookworm-slim
FROM ${BASE}

# NCCL loads the verbs libraries to use InfiniBand, RoCE or EFA.
RUN apt-get update \
 && apt-get install --yes --no-install-recommends ca-certificates ibverbs-providers python3-venv \
 && rm -rf /var/lib/apt/lists/*

ARG EXTRAS=cuda,buckets
COPY . /opt/rn50/source
RUN python3 -m venv /opt/rn50 \
 && /opt/rn50/bin/pip install --no-cache-dir "/opt/rn50/source[${EXTRAS}]"

ENV PATH=/opt/rn50/bin:/usr/local/bin:/usr/bin:/bin NVIDIA_DRIVER_CAPABILITIES=compute,utility
WORKDIR /work
CMD ["rn50", "--help"]
