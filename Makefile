PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo ui cluster test soak lint docs bench pins

demo: .venv/installed
	$(BIN)/openetl demo

ui: demo
	$(BIN)/openetl ui --config openetl-demo/openetl.yaml

cluster: .venv/installed-dev
	scripts/install-servers base
	$(BIN)/python -m scripts.cluster $(ARGS)

test: lint
	scripts/install-servers
	$(BIN)/python -m compileall -q openetl_dagster
	$(BIN)/pytest -q -n 3 --dist loadgroup
	scripts/check-install

soak: .venv/installed-dev
	scripts/install-servers
	$(BIN)/python -m compileall -q openetl_dagster
	$(BIN)/python -m pytest -p scripts.soak tests/contract -q -n 2 --dist loadgroup --timeout 0 $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed-dev
	$(BIN)/python -m scripts.reference
	$(BIN)/python -m benchmarks.chart

bench: .venv/installed-dev
	scripts/install-servers
	$(BIN)/python -m compileall -q openetl_dagster
	$(BIN)/python -m benchmarks $(ARGS)

pins: .venv/installed-dev
	$(BIN)/uv pip compile --quiet --universal --all-extras --no-header --no-annotate pyproject.toml -o constraints.txt

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt -e .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python -c constraints.txt -e '.[all,dev]'
	touch $@ .venv/installed
