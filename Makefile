PYTHON ?= python3
BIN := .venv/bin
PEERS := .venv-peers/bin

.PHONY: demo test lint oracle bench clean

demo: .venv/ready
	$(BIN)/bibun demo

test: .venv/ready
	$(BIN)/pytest -q -n 2

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

oracle: .venv-peers/ready
	$(PEERS)/pytest -q -n 2 -o addopts=--import-mode=importlib tests/oracle

bench: .venv-peers/ready
	$(PEERS)/python -m benchmarks $(ARGS)

clean:
	rm -rf .venv .venv-peers

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e ".[dev]"
	touch $@

# The peers have an environment of their own, so that the tests show that bibun needs none of them.
.venv-peers/ready: pyproject.toml benchmarks/peers.txt
	$(PYTHON) -m venv .venv-peers
	$(PEERS)/pip install -q -r benchmarks/peers.txt -e ".[dev,hub]"
	touch $@
