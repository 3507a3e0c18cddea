PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
BIN := .venv/bin
PROTOC = PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python -m grpc_tools.protoc -I. cnnreg/protos/*.proto

# The tests start hundreds of processes, each of which would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test pytest test-integration test-slow tools lint protos client bench

# Export ResNet-50, serve it, and classify IMAGES (else a sample photo) through gRPC.
run: .venv/installed
	$(BIN)/python examples/quickstart.py $(IMAGES)

test: lint pytest

pytest: .venv/installed
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

# Against real PostgreSQL, S3, Ray and other projects' clients.
test-integration: .venv/installed tools
	$(BIN)/pytest -n 2 --dist loadfile -m 'integration and not slow'

test-slow: .venv/installed tools
	$(BIN)/pytest -m slow --timeout 3600

tools:
	sh tests/integration/install.sh

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	nice $(BIN)/mypy --num-workers 2
	$(BIN)/lint-imports

protos: .venv/installed
	$(PROTOC) --python_out=. --grpc_python_out=. --mypy_out=quiet:. --mypy_grpc_out=quiet:.

# dist/cnnreg_client-*.whl. It needs nothing that is in .venv.
client:
	$(PYTHON) -m pip wheel --quiet --no-deps --wheel-dir dist ./deploy/client

bench: .venv/installed
	$(BIN)/python -m benchmarks.peers
	$(BIN)/python -m benchmarks.width

# A .venv of another Python is emptied, as its packages and its links to the interpreter would stay.
.venv/installed: .python-version pyproject.toml constraints.txt
	$(BIN)/python -m pip --version 2>/dev/null | grep -qF '(python $(PYTHON_VERSION))' || $(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev,hub,postgres,s3,ray]'
	touch $@
