MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PYTHON ?= python3
JOBS ?= 3
BIN := .venv/bin
INSTALLED := .venv/.installed
NATIVE := kernels/CMakeLists.txt $(wildcard kernels/csrc/*.* kernels/csrc/isa/*.*)
# The tests of `make check`. They start no Ray, browser or S3 server, and interpret no Triton kernel.
FAST := tests/workers tests/router tests/cluster tests/saves/test_format.py tests/formats/test_refusals.py \
  $(patsubst %,tests/kernels/test_%.py,linear quantize) \
  $(patsubst %,tests/cli/test_%.py,config docs eval llm plan vllm_flags) \
  $(patsubst %,--ignore=tests/router/test_%.py,dashboard granite openapi simulated_fleet structured) \
  $(patsubst %,--ignore=tests/workers/test_%.py,adapters real_experts) --ignore=tests/cluster/test_placement.py

.PHONY: setup serve bench check test pytest test-lowest test-gpu gpu-kit chaos simulate lint

setup: $(INSTALLED)

serve: setup
	@exec $(BIN)/shardline serve $(MODEL) $(ARGS)

bench: setup
	@exec $(BIN)/python -m benchmarks.compare --model $(MODEL) \
	  $(if $(LLAMA_BIN),--llama-bin $(LLAMA_BIN)) $(if $(GGUF_DIR),--gguf-dir $(GGUF_DIR)) \
	  $(if $(PEER_PYTHON),--peer-python $(PEER_PYTHON)) $(ARGS)

check: setup
	@$(MAKE) --no-print-directory --jobs=2 --output-sync lint pytest JOBS=2 ARGS="$(FAST) $(ARGS)"

test: lint pytest

pytest: setup
	$(BIN)/pytest --numprocesses=$(JOBS) --dist=loadgroup --no-loadscope-reorder -ra $(ARGS)

test-lowest: setup
	$(BIN)/python tests/lowest.py --numprocesses=$(JOBS) --dist=loadgroup --no-loadscope-reorder -ra $(FAST) $(ARGS)

chaos: setup
	@exec $(BIN)/python -W ignore:deprecated tests/chaos.py $(ARGS)

simulate: setup
	@PYTHONPATH=. exec $(BIN)/python tests/simulator.py $(ARGS)

# These two need no setup. They use .venv if `make setup` has made one, unless PYTHON is given.
ANY_PYTHON = $(if $(and $(filter file,$(origin PYTHON)),$(wildcard $(INSTALLED))),$(BIN)/python,$(PYTHON))

test-gpu:
	$(ANY_PYTHON) -m benchmarks.gpu $(ARGS)

gpu-kit:
	$(ANY_PYTHON) -m benchmarks.gpu.kit $(ARGS)

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

$(INSTALLED): pyproject.toml constraints.txt $(NATIVE)
	@command -v $(firstword $(CXX)) >/dev/null || { echo "Shardline's kernels need a C++ compiler, and $(CXX) was not found." \
	  "Install GCC 11 or newer: 'apt install g++' (Debian, Ubuntu) or 'dnf install gcc-c++' (Fedora, RHEL)." >&2; exit 1; }
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { \
	  echo "Shardline needs Python 3.11 or newer. Name one with 'make PYTHON=python3.11'." >&2; exit 1; }
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet 'pip>=26.3'
	@$(MAKE) --no-print-directory --jobs=2 install-dependencies install-package
	@touch $@

# Side by side, so that the kernels compile while pip downloads and unpacks.
.PHONY: install-dependencies install-package

install-dependencies:
	$(BIN)/pip install --constraint constraints.txt --only-deps '.[dev]'

install-package:
	$(BIN)/pip install --no-deps --editable .
