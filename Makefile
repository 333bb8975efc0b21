PYTHON ?= python3
BIN := .venv/bin
PEERS := .venv-peers/bin

# A hunt is a module or package of hunts/ that can be run.
HUNTS := $(patsubst hunts/%.py,%,$(shell grep -l '^if __name__' hunts/*.py)) \
	$(patsubst hunts/%/__main__.py,%,$(wildcard hunts/*/__main__.py))

.PHONY: demo test test-platforms lint docs pictures hunt oracle bench gpu-check gpu-check-emulated clean

demo: .venv/ready
	$(BIN)/bibun demo

test: .venv/ready
	$(BIN)/pytest -q -n 2

# It needs x86-64 Debian and micromamba.
test-platforms: .venv/ready
	$(BIN)/python -m tools.platforms $(ARGS)

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform win32 src/bibun/system.py --follow-imports=silent --cache-dir=.mypy_cache/windows
	$(BIN)/lint-imports
	$(BIN)/python tools/import_cycles.py src/bibun

# -W makes an error of a broken link, and of a page that index.md leaves out.
docs: .venv/ready
	$(BIN)/sphinx-build -q -E -W docs build/site

pictures: .venv/ready
	$(BIN)/python docs/pictures/make.py

hunt: $(addprefix hunt-,$(HUNTS))

hunt-programs: ARGS = --count 50000
hunt-%: .venv/ready
	$(BIN)/python -m hunts.$* $(ARGS)

oracle: .venv-peers/ready
	$(PEERS)/pytest -q -n 2 -o addopts=--import-mode=importlib tests/oracle

# An installed package has its bytecode ready, as the peers do.
bench: .venv-peers/ready
	$(PEERS)/python -m compileall -q src
	$(PEERS)/python -m benchmarks $(ARGS)

# It uses the Python at hand, which needs bibun's cuda and dev extras, and CUDA builds of PyTorch and JAX.
gpu-check:
	BIBUN_TEST_GPU=1 PYTHONPATH=src:$$PYTHONPATH $(PYTHON) -m pytest -q -n 8 tests/gpu
	PYTHONPATH=src:$$PYTHONPATH $(PYTHON) -m benchmarks.gpu

# All that can be checked without a card. It takes minutes, and needs ptxas.
gpu-check-emulated: .venv/ready
	BIBUN_TEST_GPU=emulated $(BIN)/pytest -q -n 2 tests/gpu

clean:
	rm -rf .venv .venv-peers build

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e ".[dev,docs]"
	touch $@

# The peers have an environment of their own, so that the tests show that bibun needs none of them.
.venv-peers/ready: pyproject.toml benchmarks/peers.txt
	$(PYTHON) -m venv .venv-peers
	$(PEERS)/pip install -q -r benchmarks/peers.txt -e ".[dev,hub]"
	touch $@
