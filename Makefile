MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
KERNELS := $(wildcard kernels/*.h kernels/*.cpp kernels/*/*.h kernels/*/*.cpp)

.PHONY: serve test lint install dev

serve: install
	$(BIN)/tokenloom serve $(MODEL) $(FLAGS)

test: dev
	$(BIN)/python -m pytest $(FLAGS)

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(KERNELS)

install: $(VENV)/installed
dev: $(VENV)/dev-installed

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: $(VENV)/pyvenv.cfg pyproject.toml CMakeLists.txt kernels/CMakeLists.txt $(KERNELS)
	@echo "Installing Tokenloom and building its kernels. This takes a minute or two."
	$(PIP) --editable .
	@touch $@

# trl is there only for the real chat templates that it ships, so its own dependencies are left out.
$(VENV)/dev-installed: pyproject.toml | $(VENV)/installed
	$(PIP) --editable ".[dev]"
	$(PIP) --no-deps "trl==1.20.0"
	@touch $@
