# Each target sets up .venv first, if it has to.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

.PHONY: demo test lint export bench site gpu-check gpu-recipes

demo: .venv/.base
	$(BIN)/miniddpm train --out runs/demo --resume
	$(BIN)/miniddpm sample runs/demo --out runs/demo/grid.png --seed 0

# These tests count on the CPU's repeatable bits. gpu-check runs those for CUDA.
test: export CUDA_VISIBLE_DEVICES :=
test: export PYTHONPATH := $(CURDIR)/tests/startup
# Cached bytecode saves each subprocess from compiling the package.
test: export PYTHONDONTWRITEBYTECODE :=
# Huge pages save page faults in imports and forks.
test: export GLIBC_TUNABLES := glibc.malloc.hugetlb=1
test: .venv/.dev
	MPLBACKEND=Agg OMP_NUM_THREADS=1 $(BIN)/nbdev-test --n-workers 2 --skip-folder-re '^([_.]|tutorials)'
	$(BIN)/pytest -n 2 --dist worksteal

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python tools/check_exports.py

export: .venv/.dev
	$(BIN)/ruff format -q nbs
	$(BIN)/nbdev-clean
	$(BIN)/nbdev-export
	$(BIN)/python tools/write_option_tables.py

bench: .venv/.bench
	$(BIN)/python -m benchmarks

# GPU_PYTHON names a Python that has the requirements already; then nothing is installed.
gpu-check: $(if $(GPU_PYTHON),,.venv/.dev)
	$(or $(GPU_PYTHON),$(BIN)/python) -m benchmarks.gpu_check $(ARGS)

gpu-recipes: $(if $(GPU_PYTHON),,.venv/.dev)
	$(or $(GPU_PYTHON),$(BIN)/python) -m benchmarks.gpu_recipes $(ARGS)

site: .venv/.dev
	$(BIN)/python tools/build_site.py

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv

.venv/.base: settings.ini | .venv/pyvenv.cfg
	$(BIN)/pip install -q -e .
	touch $@

.venv/.%: settings.ini | .venv/pyvenv.cfg
	$(BIN)/pip install -q -e '.[$*]'
	touch $@
