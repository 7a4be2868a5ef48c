# Every target sets up .venv on first use. `make test VENV=/some/venv` uses that environment as it is.
PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(VENV)/bin

ifeq ($(VENV),.venv)
BASE := .venv/.base-installed
DEV := .venv/.dev-installed
endif

# The tests for GPUs, null or real, need the CUDA build of torch.
CUDA_TORCH ?= torch==2.14.1
LOWEST_CUDA_TORCH ?= torch==2.11.0
CUDA_VENV ?= .venv-cuda
ifeq ($(CUDA_VENV),.venv-cuda)
CUDA := .venv-cuda/.installed
endif

# Only the modules that get imported are compiled to bytecode, which must then be kept.
export PYTHONDONTWRITEBYTECODE :=

RANKS := $(BIN)/python -m meshwright run -n 2 --threads 1
OP_SWEEPS := tests/sweeps/test_op_db.py tests/sweeps/test_static_ops.py

.PHONY: test lint docs demo bench bench-memory test-ops test-models test-hosts test-kills test-slow
.PHONY: test-nullgpu test-nullgpu-lowest test-gpu test-lowest test-newest

# Inductor takes 20 s to find out which vector instructions compile. `make test-slow` lets it.
# xdist's own order would leave the longest test, which is alone in its file, for last.
test: lint
	TORCHINDUCTOR_VEC_ISA_OK=0 $(BIN)/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder --budget

lint: $(DEV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Writes build/site. To read it with search: .venv/bin/mkdocs serve
docs: $(DEV)
	$(BIN)/mkdocs build

demo: $(BASE)
	$(RANKS) examples/demo.py

# BENCH passes flags on: make bench BENCH="--workloads small --entries ddp mw-dp"
bench: $(DEV)
	$(RANKS) benchmarks/step_time.py $(BENCH)
	$(RANKS) --no-shared-memory benchmarks/step_time.py $(BENCH)
	$(BIN)/python benchmarks/limited_link.py $(RANKS) benchmarks/step_time.py --workloads medium $(BENCH)
	$(RANKS) benchmarks/sft_trainer.py
	$(RANKS) benchmarks/dpo_trainer.py
	$(RANKS) benchmarks/generation.py
	$(RANKS) benchmarks/sft_trainer.py --qlora
	$(RANKS) benchmarks/unequal.py
	$(BIN)/python benchmarks/plan_large.py search
	$(RANKS) benchmarks/start_up.py

bench-memory: $(DEV)
	$(BIN)/python benchmarks/memory.py $(BENCH)

test-ops: $(DEV)
	$(BIN)/python -m pytest -m "" $(OP_SWEEPS)

# Rewrites docs/models.md. SWEEP passes flags on: make test-models SWEEP="--sample 20 --columns tp"
test-models: $(DEV)
	PYTHONPATH=tests $(BIN)/python -c "from sweeps.architecture_sweep import main; main()" $(SWEEP)

test-hosts: $(DEV)
	$(BIN)/python -m pytest -m "" tests/comm/test_two_hosts.py tests/cli/test_cli_hosts.py

test-kills: $(DEV)
	$(BIN)/python -m pytest -m "" tests/checkpoint/test_kills.py

test-slow: $(DEV)
	$(BIN)/python -m pytest -n 2 --dist loadfile -m slow $(addprefix --ignore=,$(OP_SWEEPS))

# TESTS passes flags on: make test-nullgpu TESTS="-m slow"
test-nullgpu: $(CUDA)
	tests/nullgpu/run $(CUDA_VENV)/bin/python -m pytest tests/nullgpu $(TESTS)

# The same on the oldest torch that pyproject.toml admits.
test-nullgpu-lowest: .venv-cuda-lowest/.installed
	tests/nullgpu/run .venv-cuda-lowest/bin/python -m pytest tests/nullgpu $(TESTS)

# On a host with one GPU or more. It writes build/gpu-report.md.
test-gpu: $(CUDA)
	$(CUDA_VENV)/bin/python tests/gpu_report.py --tests="$(TESTS)" --bench="$(BENCH)"

# The CPU's tests on the oldest versions that pyproject.toml admits, and on the newest torch.
test-lowest: .venv-lowest/.installed
	CUDA_VISIBLE_DEVICES= .venv-lowest/bin/python -m pytest $(TESTS)

test-newest: $(CUDA)
	$(CUDA_VENV)/bin/python -m pip install --quiet --editable ".[dev]"
	CUDA_VISIBLE_DEVICES= $(CUDA_VENV)/bin/python -m pytest $(TESTS)

# The tested torch goes in first, or pip would take the newest release.
.venv/.base-installed: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet --no-compile "$(TORCH)"
	.venv/bin/python -m pip install --quiet --no-compile --editable .
	touch $@

.venv/.dev-installed: .venv/.base-installed
	.venv/bin/python -m pip install --quiet --no-compile --editable ".[dev]"
	touch $@

.venv-cuda/.torch-installed: pyproject.toml
	$(PYTHON) -m venv .venv-cuda
	.venv-cuda/bin/python -m pip install --quiet --no-compile "$(CUDA_TORCH)"
	touch $@

.venv-cuda/.installed: .venv-cuda/.torch-installed
	.venv-cuda/bin/python -m pip install --quiet --no-compile pytest psutil --editable ".[hf,qlora]"
	touch $@

.venv-cuda-lowest/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-cuda-lowest
	.venv-cuda-lowest/bin/python -m pip install --quiet --no-compile "$(LOWEST_CUDA_TORCH)" pytest psutil --editable ".[hf,qlora]"
	touch $@

# pip cannot resolve downwards. Then come the tools, which leave what is installed as it is.
.venv-lowest/.installed: pyproject.toml
	$(PYTHON) -m venv --clear .venv-lowest
	.venv-lowest/bin/python -m pip install --quiet uv
	.venv-lowest/bin/uv pip install --quiet --python .venv-lowest --resolution lowest-direct --editable ".[hf]"
	.venv-lowest/bin/uv pip install --quiet --python .venv-lowest --editable ".[dev]"
	touch $@
