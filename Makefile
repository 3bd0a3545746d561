PYTHON ?= python3
# The RabbitMQ series that tests, the demo and benchmarks install: make test RABBITMQ=3.10
RABBITMQ ?= 4.2
export RABBITMQ
# Tests start the command hundreds of times, and each start would compile the package again.
unexport PYTHONDONTWRITEBYTECODE
BIN := .venv/bin

.PHONY: demo test lint bench chaos image reference lock clean

# `make demo ARGS=--console` leaves the web console running on example dead letters.
demo: .venv/demo.installed
	$(BIN)/python -m scripts.$(if $(filter --console,$(ARGS)),console_demo,demo)

test: lint
	$(BIN)/pytest -n 4 --dist worksteal $(ARGS)

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/dev.installed
	$(BIN)/python -m bench $(ARGS)

chaos: .venv/dev.installed
	$(BIN)/python -m scripts.chaos $(ARGS)

image: .venv/dev.installed
	$(BIN)/python -m scripts.build_image $(ARGS)

# Generates the pages and the JSON Schema that derive from the settings model.
reference: .venv/dev.installed
	$(BIN)/python -m scripts.generate_reference

# `make lock ARGS=--upgrade` selects the latest release of each library.
COMPILE := $(BIN)/uv pip compile --quiet --universal --python-version 3.15 --no-header --no-annotate
lock:
	$(COMPILE) $(ARGS) pyproject.toml --all-extras --group dev -o requirements/dev.txt
	$(COMPILE) pyproject.toml --group demo -c requirements/dev.txt -o requirements/demo.txt
	$(COMPILE) pyproject.toml --all-extras -c requirements/dev.txt -o requirements/image.txt

clean:
	rm -rf .venv .tools dist

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%.installed: requirements/%.txt pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -r $< -e .
	touch $@
