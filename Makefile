# Each target installs what it needs: Python packages in .venv, and programs through .ci/need.
PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(CURDIR)/.tools/node/bin:$(PATH)

.PHONY: demo test test-oldest test-scale bench lint

demo: .venv/.demo
	@$(BIN)/python -m examples.refund_agent

test: .venv/.dev
	@sh .ci/need chromium node
	$(BIN)/pytest -n auto --maxprocesses=4 $(ARGS)

# Each framework at the lower bound that pyproject.toml gives it, in an environment of its own.
FRAMEWORKS := openai-agents|pydantic-ai-slim|langchain|langchain-core|langgraph|google-adk|strands-agents|mcp
test-oldest: .venv/.dev
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python .venv-oldest
	grep -oE '"($(FRAMEWORKS))>=[0-9.]+' pyproject.toml | sed 's/"//; s/>=/==/' >.venv-oldest/bounds.txt
	$(BIN)/uv pip install --quiet --python .venv-oldest --constraints .venv-oldest/bounds.txt --editable '.[dev]'
	.venv-oldest/bin/pytest tests/integrations $(ARGS)

test-scale: .venv/.dev
	@sh .ci/need postgres pgbouncer temporal
	$(BIN)/pytest -m scale $(ARGS)

bench: .venv/.dev
	@sh .ci/need postgres temporal
	$(BIN)/python -m benchmarks $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports
	$(BIN)/agentfsm diagram --check diagrams

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 15) and "agentfsm needs Python 3.15+: make PYTHON=...")'
	$(PYTHON) -m venv .venv

.venv/.demo: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[openai]' httpx
	@touch $@

# The frameworks bring some hundreds of packages, which uv installs many times faster than pip.
.venv/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --editable '.[dev]'
	@touch $@ .venv/.demo
