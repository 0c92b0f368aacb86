# Every target sets up .venv by itself. PYTHON must be 3.11 or later.
PYTHON ?= python3
IMAGE ?= gpulease:0.1.0
BIN := .venv/bin
VENV := .venv/installed

.PHONY: demo test lint e2e image manifests bench bench-packing soak clean

demo: $(VENV) ## Show pods sharing a GPU, on a throwaway local cluster
	@$(BIN)/gpulease demo

test: $(VENV) ## Unit, simulation and integration tests; ARGS goes to pytest
	$(BIN)/pytest $(ARGS)

lint: $(VENV)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

e2e: $(VENV) ## helm install on kind, or as root on a real local kubelet
	$(BIN)/python -m e2e $(ARGS)

image: $(VENV)
	$(BIN)/python -m tools.build_image $(IMAGE)

manifests: $(VENV) ## Render manifests/ and docs/reference.md again, after a change to the chart or a metric
	$(BIN)/python -m tools.render_manifests
	$(BIN)/python -m tools.render_reference

bench: $(VENV) ## gpulease, plain kube-scheduler and DRA side by side
	$(BIN)/python -m bench.burst $(ARGS)

bench-packing: $(VENV) ## Replay the pod list TRACE through the placement code
	@test -n "$(TRACE)" || { echo "name a pod list: make bench-packing TRACE=FILE (see docs/performance.md)" >&2; exit 2; }
	@$(BIN)/python -m bench.packing "$(TRACE)"

soak: $(VENV) ## Ten minutes of churn and faults on a real control plane
	$(BIN)/python -m tests.soak $(ARGS)

clean:
	rm -rf .venv .mypy_cache .ruff_cache .pytest_cache .import_linter_cache .hypothesis

$(VENV): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "gpulease needs Python 3.11 or later: make PYTHON=python3.11")'
	@echo "Installing gpulease and its tools into .venv ..."
	@test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	@$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@
