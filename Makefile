# Every target sets up .venv by itself. PYTHON must be 3.11 or later.
PYTHON ?= python3
IMAGE ?= gpulease:0.1.0
BIN := .venv/bin
VENV := .venv/installed
# PyTorch for CUDA takes over 5 GB, so it has an environment of its own.
PYTORCH := .venv/pytorch
RELEASE = $(BIN)/python -m tools.release --tag="$$TAG" --registry="$$REGISTRY" $(if $(PLAIN_HTTP),--plain-http)

C_FILES := $(wildcard bench/*.c device_plugin/cap/*.[ch] tests/cap/*.[ch] tests/support/*/*.[ch])
C_CHECKS := -std=c11 -Wall -Wextra -Wshadow -Wconversion -Werror

# Each worker has a control plane of its own. The tests mostly wait, so more workers than cores pay off.
WORKERS ?= 4
# The tests start hundreds of Python processes, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-pytorch lint e2e image dist publish-image publish requirements manifests bench bench-packing soak fuzz sign clean

demo: $(VENV) ## Show sharing, the cap, parking, a reclaim and serving, on a throwaway local cluster
	@$(BIN)/gpulease demo

test: $(VENV) ## Unit, chart and integration tests; ARGS goes to pytest
	$(BIN)/pytest -m "not slow and not pytorch" -n $(WORKERS) --dist worksteal $(ARGS)

test-slow: $(VENV) ## What is slow by nature, such as NVIDIA's libcuda, the simulation and the upgrade
	$(BIN)/pytest -m slow -n 2 --dist loadfile $(ARGS)

test-pytorch: $(VENV) $(PYTORCH)/installed ## Real PyTorch on real libcuda, through the cap, a park and a wake
	GPULEASE_TEST_PYTORCH=$(abspath $(PYTORCH))/bin/python $(BIN)/pytest -m pytorch tests/cap $(ARGS)

lint: $(VENV)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(C_FILES)
	for file in device_plugin/cap/*.c; do $(CC) $(C_CHECKS) -fanalyzer -c -o /dev/null $$file || exit; done
	$(CC) $(C_CHECKS) -fsyntax-only tests/cap/*.c
	$(CC) -std=c11 -Wall -Wextra -Werror -fsyntax-only tests/support/libcuda/*.c

e2e: $(VENV) ## helm install on kind, or as root on a real local kubelet
	$(BIN)/python -m e2e $(ARGS)

image: $(VENV)
	$(BIN)/python -m tools.build_image $(IMAGE)

dist: $(VENV) ## The wheel, the chart and the krew plugin of the release TAG, in dist/
	$(RELEASE) dist $(if $(DOWNLOADS),--downloads="$$DOWNLOADS")

publish-image: $(VENV) ## Build this architecture's image, and push it to REGISTRY
	$(RELEASE) image $(ARGS)

publish: $(VENV) ## Join the architectures' images, and push the chart
	$(RELEASE) publish $(ARGS)

sign: $(VENV) ## Sign the published image and chart, attach the SBOMs, and sign the files in dist/
	$(RELEASE) sign $(ARGS)

requirements: $(VENV) ## Pin the image's dependencies again, at their newest versions
	$(BIN)/python -m tools.pin_requirements

manifests: $(VENV) ## Render the CRDs, manifests/ and docs/reference.md again, after a change to their sources
	$(BIN)/python -m tools.render_crds
	$(BIN)/python -m tools.render_manifests
	$(BIN)/python -m tools.render_reference

bench: $(VENV) ## gpulease, plain kube-scheduler and DRA side by side
	$(BIN)/python -m bench.burst $(ARGS)

bench-packing: $(VENV) ## Replay the pod list TRACE through the placement code
	@test -n "$(TRACE)" || { echo "name a pod list: make bench-packing TRACE=FILE (see bench/README.md)" >&2; exit 2; }
	@$(BIN)/python -m bench.packing "$(TRACE)"

soak: $(VENV) ## Ten minutes of churn and faults on a real control plane
	$(BIN)/python -m tests.soak $(ARGS)

fuzz: $(VENV) ## Fuzz the parsers for two minutes, and the cap's library with 300 seeds
	$(BIN)/pip install --quiet atheris
	$(BIN)/python -m tests.fuzz_parsers -max_total_time=120 -max_len=200 -use_value_profile=1
	GPULEASE_FUZZ_SEEDS=300 $(BIN)/pytest -n 2 tests/cap/test_fuzz.py

clean:
	rm -rf .venv .mypy_cache .ruff_cache .pytest_cache .import_linter_cache .hypothesis

$(PYTORCH)/installed:
	$(PYTHON) -m venv $(PYTORCH)
	$(PYTORCH)/bin/pip install --quiet torch==2.14.1 numpy
	@touch $@

$(VENV): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "gpulease needs Python 3.11 or later: make PYTHON=python3.11")'
	@echo "Installing gpulease and its tools into .venv ..."
	@test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	@$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@
