# Each target sets up VENV when it needs to. CUDA overrides the look at the cards: 0 for none, 1 for
# CUDA 12, 13 for B200 and GB200, and legacy for V100 and P100, which later cuDNNs have dropped.
VENV ?= .venv
HAS_CARD = nvidia-smi --query-gpu=compute_cap --format=csv,noheader | grep -qE
CUDA ?= $(shell nvidia-smi -L >/dev/null 2>&1 && \
  if $(HAS_CARD) '^ *(6\.|7\.[0-4])'; then echo legacy; \
  elif $(HAS_CARD) '^ *1[01]\.'; then echo 13; else echo 1; fi)
TORCH ?= .venv-torch
WITH_CUDA ?= .venv-cuda
S3 ?= .venv-s3
PYTHON ?= python3 python3.13 python3.12 python3.11 python

EXTRAS_1 := ,cuda
EXTRAS_13 := ,cuda13
EXTRAS_legacy := ,cuda-legacy
EXTRAS := dev$(EXTRAS_$(CUDA))
# JAX does not start with two CUDA plugins.
RIVAL := $(if $(EXTRAS_$(CUDA)),$(if $(filter 13,$(CUDA)),cuda12,cuda13))
READY := $(VENV)/.ready-$(EXTRAS)
BIN := $(VENV)/bin
TWO_AT_ONCE := -n 2 --dist worksteal

# Container images often set it. Each of the tests' many processes would then compile its imports.
unexport PYTHONDONTWRITEBYTECODE
export TORCH_PYTHON = $(abspath $(TORCH))/bin/python
export MINIO ?= $(abspath $(S3))/bin/minio

.PHONY: help setup demo test test-slow test-faults test-cluster test-cuda test-gpu test-recipes lint docs pin

help:
	@echo "make demo          train a small model on bundled images, on the CPU"
	@echo "make test          the tests"
	@echo "make setup         only install (CUDA=1 VENV=DIR on a login node)"
	@echo "make lint          ruff and mypy"
	@echo "make docs          rewrite the reference of commands and keys from the code"
	@echo "make pin           rewrite requirements.txt from what is installed"
	@echo "make test-slow     the longer runs, pretrained weights, the installers (installs PyTorch)"
	@echo "make test-faults   kills, stalls and failing storage in real processes, as any user"
	@echo "make test-cluster  those, and a real Slurm, mpirun, torchrun and S3 (installs them; as root)"
	@echo "make test-cuda     compile for GPUs without one (installs 6 GB of CUDA wheels)"
	@echo "make test-gpu      the real trainer on this machine's GPUs, or in small on its CPU"
	@echo "make test-recipes  run, resume and compile every shipped config and example, and build the container"

setup: $(READY)

demo: $(READY)
	@$(BIN)/python train.py --config=configs/demo.py

test: $(READY)
	$(BIN)/pytest -q -m "not slow and not faults and not cluster and not cuda and not gpu and not recipes" $(TWO_AT_ONCE)

test-slow: $(READY) $(TORCH)/.ready
	$(BIN)/pytest -q -m "slow and not recipes" $(TWO_AT_ONCE)

# These two run four at once, since their tests spend much of their time waiting.
test-faults: $(READY)
	$(BIN)/pytest -q -m "faults and not cluster" -n 4 --dist worksteal

test-cluster: $(READY) $(TORCH)/.ready
	scripts/install_cluster_tools.sh $(abspath $(S3))
	$(BIN)/pytest -q -m "faults or cluster" -n 4 --dist worksteal

test-cuda: $(WITH_CUDA)/.ready
	$(WITH_CUDA)/bin/python -m pytest -q -m "cuda and not recipes"

# It installs nothing where a Python has what a resident run needs, as a JAX container can.
GPU_PYTHON ?= $(shell test ! -e $(BIN)/python && python3 -c 'import jax, platformdirs, pynvml, pytest, tenacity' 2>/dev/null && echo python3)
test-gpu:
	$(if $(GPU_PYTHON),,$(MAKE) --no-print-directory setup)
	$(or $(GPU_PYTHON),$(BIN)/python) -m pytest -v -s -m gpu --confcutdir=tests/gpu tests/gpu

test-recipes: $(WITH_CUDA)/.ready $(TORCH)/.ready
	scripts/install_cluster_tools.sh $(abspath $(S3)) debootstrap buildah
	$(WITH_CUDA)/bin/python -m pytest -q -m recipes $(TWO_AT_ONCE)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(READY)
	$(BIN)/python -m scripts.make_reference

# The versions that requirements.txt is to pin are those in VENV.
pin: $(READY)
	$(BIN)/python -m scripts.pin_requirements

$(READY): pyproject.toml | $(BIN)/pip
	@echo "Installing into $(VENV). This takes a minute or two."
	@$(if $(RIVAL),$(BIN)/pip uninstall -qq --yes jax-$(RIVAL)-plugin jax-$(RIVAL)-pjrt; rm -f $(VENV)/.ready-*cuda*)
	@$(BIN)/pip install --quiet --disable-pip-version-check --editable ".[$(EXTRAS)]"
	@touch $@

# PyTorch checks the exports, and has torchrun. It has a folder of its own, since its CUDA wheels would replace JAX's.
$(TORCH)/.ready: | $(BIN)/pip
	$(BIN)/python -m venv $(TORCH)
	$(TORCH)/bin/pip install --quiet --disable-pip-version-check --no-compile torchvision timm transformers
	@touch $@

# VENV's packages with the CUDA wheels on top, so that other suites can run while these install.
$(WITH_CUDA)/.ready: $(READY)
	$(BIN)/python -m venv --without-pip $(WITH_CUDA)
	ls -d $(abspath $(VENV))/lib/*/site-packages > $$(ls -d $(WITH_CUDA)/lib/*/site-packages)/base.pth
	$(WITH_CUDA)/bin/python -m pip install --quiet --disable-pip-version-check 'jax[cuda12]'
	@touch $@

$(BIN)/pip:
	@for python in $(PYTHON); do \
	  $$python -c 'import sys, ensurepip; sys.exit(not (3, 11) <= sys.version_info < (3, 14))' \
	    2>/dev/null && exec $$python -m venv $(VENV); \
	done; \
	echo "rn50 needs Python 3.11, 3.12 or 3.13 with its venv module, and found none (tried $(PYTHON))."; \
	echo "Get one with 'apt install python3-venv', 'uv python install 3.12' or your site's"; \
	echo "'module load python'. If it has another name, run make with PYTHON=/path/to/python."; \
	exit 2
