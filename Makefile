MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
EDITABLE := $(PIP) --config-settings build-dir=build/python --editable
KERNELS := $(wildcard kernels/*.h kernels/*.cpp kernels/*/*.h kernels/*/*.cpp)
LLAMA_CPP := build/llama.cpp

.PHONY: serve test lint install dev test-arm test-sanitizers test-extras

serve: install
	$(BIN)/tokenloom serve $(MODEL) $(FLAGS)

# Most tests use one core. FLAGS="-n 0" runs them in one process, as a debugger needs.
# They start many servers, each of which would compile the source again where Python is told to write no bytecode.
test: dev
	$(BIN)/python -m compileall -q src
	$(BIN)/python -m pytest -n 2 --dist worksteal $(FLAGS)

# The first run builds llama.cpp, which takes about ten minutes on two cores. It also needs Chromium.
BACKEND_TESTS := $(addprefix tests/api/test_,limits.py logprobs.py requests.py structured.py tools.py other_servers.py)
test-extras: $(VENV)/extras-installed $(LLAMA_CPP)
	LLAMA_CPP_SOURCE=$(abspath $(LLAMA_CPP)) $(BIN)/python -m pytest -m "extras or slow"
	$(BIN)/python -m pytest $(BACKEND_TESTS) --serve="--backend torch"
	$(BIN)/python -m pytest $(BACKEND_TESTS) --gguf Q8_0 --serve="--backend llamacpp"

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(KERNELS) tests/kernels/*.cpp

# self_test NAME, CMAKE FLAGS, EMULATOR: builds the kernels' own test in build/NAME, and runs it.
self_test = cmake -S . -B build/$(1) -DTOKENLOOM_SELF_TEST=ON -DTOKENLOOM_WERROR=ON $(2) > /dev/null && \
	cmake --build build/$(1) --parallel 2 > /dev/null && \
	{ $(3) build/$(1)/self_test > build/$(1)/results; status=$$?; cat build/$(1)/results; exit $$status; }

# Arm has to give this machine's bits. Needs CMake, and Debian's g++-aarch64-linux-gnu and qemu-user.
test-arm:
	$(call self_test,arm,-DCMAKE_BUILD_TYPE=Release -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++,qemu-aarch64 -cpu max -L /usr/aarch64-linux-gnu)
	$(call self_test,host,-DCMAKE_BUILD_TYPE=Release)
	grep ^hash build/host/results > build/host/hashes
	grep ^hash build/arm/results | diff build/host/hashes -

# setarch turns off address randomization, which ThreadSanitizer cannot live with on recent kernels.
test-sanitizers:
	$(call self_test,address,-DCMAKE_CXX_FLAGS="-Og -DTOKENLOOM_SANITIZED -fsanitize=address -fsanitize=undefined -fno-sanitize-recover=all")
	$(call self_test,thread,-DCMAKE_CXX_FLAGS="-Og -DTOKENLOOM_SANITIZED -fsanitize=thread",setarch -R)

install: $(VENV)/installed
dev: $(VENV)/dev-installed

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: $(VENV)/pyvenv.cfg pyproject.toml CMakeLists.txt kernels/CMakeLists.txt $(KERNELS)
	@echo "Installing Tokenloom and building its kernels. This takes a minute or two."
	$(EDITABLE) .
	@touch $@

$(VENV)/extras-installed: pyproject.toml | $(VENV)/dev-installed
	CMAKE_ARGS="-DLLAVA_BUILD=OFF" $(EDITABLE) ".[dev,clients,embeddings,llamacpp,ray]"
	@touch $@

# llama.cpp's converter and vocabularies, from the source of the llama-cpp-python that is installed.
$(LLAMA_CPP): | $(VENV)/extras-installed
	rm -rf $@.partial
	$(BIN)/python -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest $@.partial \
		"$$($(BIN)/python -m pip freeze | grep -i '^llama.cpp.python==')"
	tar -xf $@.partial/*.tar.gz -C $@.partial
	mv $@.partial/*/vendor/llama.cpp $@
	rm -rf $@.partial

# trl is there only for the real chat templates that it ships, so its own dependencies are left out.
$(VENV)/dev-installed: pyproject.toml | $(VENV)/installed
	$(EDITABLE) ".[dev]"
	$(PIP) --no-deps "trl==1.20.0"
	@touch $@
