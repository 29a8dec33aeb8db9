PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --constraint requirements/constraints.txt
UNPINNED := $(BIN)/python -m pip install --quiet --no-deps --upgrade --no-compile
PYTEST := PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(BIN)/python -m pytest

.PHONY: setup demo test quick lint format stubs clean

setup: $(VENV)/.compiled  ## make .venv, with Weighbridge and the development tools

demo: $(VENV)/.product  ## catch a broken reload, then estimate a large model
	$(BIN)/weighbridge demo

test: $(VENV)/.compiled $(VENV)/.sglang $(VENV)/.sglang-earlier $(VENV)/.floors $(VENV)/.vllm $(VENV)/.trainers  ## everything, real engines and trainers included
	$(PYTEST) --numprocesses 2 --dist loadgroup --durations 10

quick: $(VENV)/.compiled  ## the tests for daily work
	$(PYTEST) --numprocesses 2 --dist loadgroup -m "not slow and not sglang"

lint: $(VENV)/.dev  ## ruff, mypy, the protos, the stubs and the import rules
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/buf lint
	$(BIN)/python scripts/generate_stubs.py --check
	$(BIN)/lint-imports

format: $(VENV)/.dev
	$(BIN)/ruff check --fix
	$(BIN)/ruff format

stubs: $(VENV)/.dev  ## after a change to proto/
	$(BIN)/python scripts/generate_stubs.py

clean:
	rm -rf $(VENV) dist tensorcast/tensor_cast/simulation/_compiled

# torch goes first, so that nothing else pulls in another release of it. The last step fills numba's cache.
$(VENV)/.product: pyproject.toml requirements/constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Weighbridge needs Python 3.11+: make PYTHON=python3.11")'
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(PIP) torch
	$(PIP) --editable .
	$(BIN)/python -c 'import torch, weighbridge.checker.preparation as kernels; kernels.prepare(torch.device("cpu"))'
	touch $@

$(VENV)/.dev: $(VENV)/.product requirements/dev.txt
	$(PIP) --requirement requirements/dev.txt
	touch $@

# The install compiles the simulator. After a change it runs from its sources, until this compiles it again.
$(VENV)/.compiled: $(VENV)/.dev $(shell find tensorcast/tensor_cast/simulation -name '*.py')
	$(BIN)/python hatch_build.py
	touch $@

# The pretend GPU reads FlashInfer's source.
# SGLang and torchao change how transformers behaves, so each gets a folder that only the tests' children see.
$(VENV)/.sglang: $(VENV)/.dev requirements/sglang.txt
	$(PIP) --requirement requirements/sglang.txt
	$(PIP) --no-deps --upgrade --target $(VENV)/sglang-site sglang==1.0.1 torchvision==0.28.0
	$(PIP) --no-deps --upgrade --target $(VENV)/torchao-site torchao==0.18.0
	$(PIP) --no-deps --upgrade --no-compile --target $(VENV)/flashinfer-site flashinfer-python==0.7.7
	touch $@

# The releases that verl and miles pin, with the transformers of each. They borrow the rest from the latest.
$(VENV)/.sglang-earlier: $(VENV)/.sglang
	$(UNPINNED) --target $(VENV)/sglang-0.5.12-site sglang==0.5.12 transformers==5.9.0 tokenizers==0.22.2 orjson
	$(UNPINNED) --target $(VENV)/sglang-0.5.16-site sglang==0.5.16 transformers==5.12.1 tokenizers==0.22.2 orjson
	touch $@

# Megatron's wheels ask for Python 3.12. The parts that the tests use run on 3.11 too.
$(VENV)/.trainers: $(VENV)/.dev requirements/trainers.txt
	$(UNPINNED) --target $(VENV)/trainers-site --requirement requirements/trainers.txt
	$(UNPINNED) --target $(VENV)/megatron-site --python-version 3.12 --only-binary :all: --ignore-requires-python \
		megatron-core==0.19.2 megatron-bridge==0.6.2
	touch $@

# The lowest versions that pyproject.toml admits. None of them depends on torch.
$(VENV)/.floors: $(VENV)/.dev scripts/floors.py
	rm -rf $(VENV)/floors-site
	$(BIN)/python -m pip install --quiet --no-compile --target $(VENV)/floors-site $$($(BIN)/python scripts/floors.py)
	touch $@

# vLLM's pins differ from SGLang's, so its folder holds its dependencies too. This is the CUDA wheel, without CUDA.
$(VENV)/.vllm: $(VENV)/.dev requirements/vllm.txt
	$(PIP) --upgrade --target $(VENV)/vllm-site --requirement requirements/vllm.txt
	$(PIP) --no-deps --upgrade --target $(VENV)/router-site sglang-router==0.3.2 vllm-router==0.1.17
	$(PIP) --no-deps --upgrade --target $(VENV)/vllm-site vllm==0.33.0 xgrammar==0.2.8 compressed-tensors==0.17.0
	touch $@
