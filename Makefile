PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip --quiet
# The test processes share the cores, so their threads must not spin while they wait.
PYTEST := OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest -q -n 2
# Optional packages live apart, so that `make test` proves that the library works without them.
CLUSTER := $(CURDIR)/.venv/optional/cluster
TRITON := $(CURDIR)/.venv/optional/triton

.PHONY: demo test test-cluster test-triton test-cuda tune-cuda test-wheel fuzz lint docs bench

demo: .venv/has-examples
	$(BIN)/python examples/segment_lidar.py

test: .venv/has-test
	$(PYTEST) -m "not slow"

test-cluster: .venv/has-test $(CLUSTER)
	PYTHONPATH=$(CLUSTER) $(PYTEST) --require cluster -m "not triton"

test-triton: .venv/has-test $(TRITON)
	PYTHONPATH=$(TRITON) TRITON_INTERPRET=1 $(PYTEST) --require triton -m "triton and not slow"
	PYTHONPATH=$(TRITON) $(PYTEST) --require triton tests/kernels/cuda/test_compile.py tests/kernels/cuda/test_launch.py

# Uses the interpreter as it is and installs nothing, so it needs no network. Compiling takes most of the time.
DEVICE ?= cuda
test-cuda:
	$(PYTHON) -m pytest -q -n 8 --device $(DEVICE) -m "not slow"
	$(PYTHON) -m benchmarks --device $(DEVICE) accelerator

tune-cuda:
	$(PYTHON) -m benchmarks.tilings --device $(DEVICE)

test-wheel: .venv/has-docs
	$(BIN)/python tests/check_wheel.py

fuzz: .venv/has-test
	NUMBA_BOUNDSCHECK=1 $(PYTEST) --hypothesis-profile long --hypothesis-show-statistics -m hypothesis

lint: .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/has-docs
	$(BIN)/mkdocs build --strict

bench: .venv/has-bench $(CLUSTER)
	PYTHONPATH=$(CLUSTER) $(BIN)/python -m benchmarks --write $(SUITES)

.venv/has-torch:
	$(PYTHON) -m venv .venv
	$(PIP) install torch==2.13.0
	touch $@

.venv/has-%: pyproject.toml | .venv/has-torch
	$(PIP) install --editable ".[$*]"
	touch $@

# These build against the installed torch, with a C++ compiler: about ten minutes.
$(CLUSTER): | .venv/has-torch
	$(PIP) install --upgrade setuptools wheel ninja
	PATH="$(CURDIR)/$(BIN):$$PATH" MAX_JOBS=2 $(PIP) install --no-build-isolation --no-deps --target $@ \
		torch_cluster==1.6.3 torch_scatter==2.1.2

$(TRITON): | .venv/has-torch
	$(PIP) install --no-deps --target $@ "triton==3.7.*"
