PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint docs bench

demo: .venv/.base
	$(BIN)/streamscale scale data/train.parquet -o demo/train.parquet --exclude price --overwrite
	$(BIN)/streamscale transform demo/train.parquet.scaler.json data/test.parquet \
		-o demo/test.parquet --overwrite

test: .venv/.test
	$(BIN)/pytest --numprocesses auto --dist loadfile

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/.docs
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs \
		--doctree-dir build/doctrees . build/site
	@echo "Open build/site/index.html"

bench: .venv/.bench
	$(BIN)/python -m bench $(ARGS)

.venv/.base: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/.%: .venv/.base
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
