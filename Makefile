# TF picks the environment: latest, tf115, or a 2.x release such as tf26 or tf215.
# Each is set up under .venv/ on first use.
TF ?= latest
ARGS ?=
# How many processes share the tests: one for each core, or with 0 only pytest's own.
JOBS ?= auto
# Editable installs write to the checkout, so parallel set-ups pass a command such as flock here.
LOCK ?=

# The Pythons that an environment can use, best first.
pythons = $(if $(filter tf115,$1),3.7,$(if $(filter tf26 tf27 tf28 tf29 tf210 tf211,$1),3.9 3.8 3.7,\
	$(if $(filter tf21%,$1),3.11 3.10 3.9,3.11 3.12 3.13 3.10)))
requirements = $(if $(filter tf2%,$1),-r requirements/tf2.txt "tensorflow==2.$(1:tf2%=%).*",-r requirements/$1.txt)

BIN := .venv/$(TF)/bin
READY := .venv/$(TF)/ready
export TF_CPP_MIN_LOG_LEVEL ?= 2
# pip compiles nothing ahead, so each module is compiled when it is first imported, and must then be kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo distilbert test test-all test-slow test-other-onednn test-models bench fuzz lint setup
.PHONY: test-model-runs test-model-graphs example-packages versions docs

demo: $(READY)
	$(BIN)/python examples/demo.py $(ARGS)

distilbert: example-packages
	$(BIN)/python examples/distilbert.py $(ARGS)

PYTEST := $(BIN)/python -m pytest -n $(JOBS) --dist loadfile
test: $(READY)
	$(PYTEST) -m "not slow and not models" $(ARGS)

test-all: $(READY)
	$(if $(ARGS),$(PYTEST) -m "not models" $(ARGS),$(MAKE) test test-slow)
	$(if $(ARGS)$(filter tf115 tf26 tf27 tf28,$(TF)),,$(MAKE) test-other-onednn)

test-slow: $(READY)
	$(PYTEST) -m "slow and not models" $(ARGS)

# oneDNN changes what Grappler makes of a graph, and the CPU decides whether it is on. So the rewrite's quick
# tests also run the other way. 1.15 has no such switch, and before 2.9 it is an experiment that can crash
# plain float32 convolutions. To save minutes, those below run only one way.
ONE_WAY := analysis options plan policy stages/clusters stages/attention/test_libraries.py stages/attention/test_on_gpu.py
OTHER_ONEDNN := from castwise.base.tf.internals import onednn_enabled; print(int(not onednn_enabled()))
test-other-onednn: $(READY)
	TF_ENABLE_ONEDNN_OPTS=$$($(BIN)/python -c '$(OTHER_ONEDNN)') $(PYTEST) -m "not slow and not models" \
		tests/graph_rewrite $(addprefix --ignore tests/graph_rewrite/,$(ONE_WAY))

# Whole models, two of them downloaded.
test-models: test-model-runs $(if $(ARGS),,test-model-graphs)

test-model-runs: example-packages
	$(BIN)/python -m pytest -m models --ignore tests/graph_rewrite $(ARGS)

# The remapper fuses for a GPU only with oneDNN off.
test-model-graphs: example-packages
	TF_ENABLE_ONEDNN_OPTS=0 $(BIN)/python -m pytest -m models tests/graph_rewrite

example-packages: $(READY)
	$(BIN)/pip install -q --no-compile -r requirements/examples.txt

bench: $(READY)
	$(BIN)/python benchmarks/speed.py $(ARGS)
	$(if $(ARGS),,$(BIN)/python benchmarks/frameworks.py)
	$(if $(ARGS),,$(BIN)/python benchmarks/eager.py)
	$(if $(ARGS),,$(BIN)/python benchmarks/checking.py)
	$(if $(ARGS),,$(BIN)/python benchmarks/memory.py precision --models conv)

GRAPHS ?= 5000
fuzz: $(READY)
	CASTWISE_FUZZ_GRAPHS=$(GRAPHS) $(BIN)/python -m pytest tests/graph_rewrite/test_properties.py $(ARGS)

setup: $(READY)

# The generated parts of the manual.
docs: $(READY)
	$(BIN)/python docs/reference.py
	$(BIN)/python benchmarks/chart.py docs/performance.md docs/speed.svg

# Tries each entry point on each minor release, and writes the table in docs/install.md.
versions:
	python3 .ci/versions.py $(ARGS)

# Only a strict editable install lets mypy and import-linter follow setup.py's mapping of folders to import names.
lint: .venv/lint/ready
	.venv/lint/bin/ruff check .
	.venv/lint/bin/ruff format --check .
	$(LOCK) .venv/lint/bin/pip install -q --no-deps -e . --config-settings editable_mode=strict
	.venv/lint/bin/mypy -p castwise
	.venv/lint/bin/lint-imports --no-cache

.venv/%/ready: requirements/*.txt pyproject.toml setup.py
	python="$(PYTHON)"; [ -n "$$python" ] || python="$$(.ci/find-python $(call pythons,$*))" && "$$python" -m venv .venv/$*
	.venv/$*/bin/pip install -q --upgrade pip
	.venv/$*/bin/pip install -q --no-compile $(call requirements,$*)
	$(if $(filter lint,$*),,$(LOCK) .venv/$*/bin/pip install -q -e . && .venv/$*/bin/castwise build)
	touch $@
