PYTHON ?= python3
BIN := .venv/bin
DEMO := demo
# More than the cores, since many tests wait for a daemon's timers.
WORKERS ?= $(shell echo $$(($$(nproc) + 4)))

.PHONY: run test test-deploy test-page lint docs soak bench accuracy kernels zoo conformance gpu-kit clean

run: .venv/installed $(DEMO)/models
	@echo "Drop more .onnx files into $(abspath $(DEMO)/models)"
	@echo "Engines appear in $(abspath $(DEMO)/engines); try $(BIN)/trtd status"
	@$(BIN)/trtd run --models $(DEMO)/models --engines $(DEMO)/engines --state $(DEMO)/state $(ARGS)

test: .venv/installed-dev
	$(BIN)/pytest -n $(WORKERS) --dist loadgroup $(ARGS)

# These two need large installs, so `make test` and CI leave them out.
test-deploy: .venv/installed-dev
	.ci/install-cluster-tools
	$(BIN)/pytest -m deploy tests/deploy $(ARGS)

test-page: .venv/installed-dev
	.ci/install-browser
	$(BIN)/pytest -m page tests/page $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: .venv/installed-dev
	$(BIN)/python -m tests.manual.references

soak: .venv/installed-dev
	$(BIN)/python -m tests.soak $(ARGS)

# It times a plain install, as users have. Only some groups need the zoo's exports.
bench: $(if $(filter deliveries detr features reuse yolo zoo,$(or $(ARGS),zoo)),.cache/zoo/exported)
	$(PYTHON) -m venv .cache/plain
	.cache/plain/bin/pip install --quiet . polygraphy pytest
	.cache/plain/bin/python -m benchmarks.speed $(ARGS)

accuracy: .venv/installed-dev .cache/zoo/exported
	$(BIN)/python -m benchmarks.accuracy $(ARGS)

kernels: .venv/installed-dev .cache/kernels/installed
	$(BIN)/python -m benchmarks.kernels $(ARGS)

# ModelOpt takes torch and ONNX Runtime from the exporters' environment.
.cache/kernels/installed: benchmarks/kernels/requirements.txt .cache/zoo/exported
	.cache/zoo/venv/bin/pip install --quiet --no-deps --upgrade --target $(@D)/modelopt --requirement $<
	.cache/zoo/venv/bin/python -m benchmarks.kernels.reranker
	@touch $@

conformance: .venv/installed-dev
	$(BIN)/python -m benchmarks.conformance $(ARGS)

gpu-kit: | $(BIN)/pip
	$(BIN)/python -m benchmarks.gpu.pack dist/gpu-kit.tar.xz

# The exporters need gigabytes of packages, and one of them is AGPL, so they stay apart.
zoo: .venv/installed-dev .cache/zoo/exported
	$(BIN)/python -m benchmarks.zoo.packages .cache/zoo/models
	$(BIN)/python -m benchmarks.zoo .cache/zoo/models $(ARGS)

.cache/zoo/exported: benchmarks/zoo/exports.py benchmarks/zoo/requirements.txt
	$(PYTHON) -m venv .cache/zoo/venv
	.cache/zoo/venv/bin/pip install --quiet --requirement benchmarks/zoo/requirements.txt
	.cache/zoo/venv/bin/python benchmarks/zoo/exports.py .cache/zoo/models
	@touch $@

clean:
	rm -rf .venv .cache dist $(DEMO)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "trtd needs Python 3.11 or later. Run: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	$(BIN)/python -m compileall -q daemon
	@touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	$(BIN)/python -m compileall -q daemon
	@touch $@ .venv/installed

$(DEMO)/models: | .venv/installed
	$(BIN)/python examples/sample_model.py $@/sample.onnx
