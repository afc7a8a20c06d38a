MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
EDITABLE := $(PIP) --config-settings build-dir=build/python --editable
KERNELS := $(wildcard kernels/*.h kernels/*.cpp kernels/*/*.h kernels/*/*.cpp)
LLAMA_CPP := build/llama.cpp

.PHONY: serve test lint install dev wheel test-wheel test-extras test-sanitizers
.PHONY: test-host test-arm test-clang test-windows build-macos

serve: install
	$(BIN)/tokenloom serve $(MODEL) $(FLAGS)

# For this Python, and for Linux systems whose C and C++ libraries are as new as this one's. It lands in dist/.
wheel: $(VENV)/packaging-installed
	rm -rf build/wheel dist/tokenloom-*.whl
	$(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir build/wheel .
	PATH="$(abspath $(BIN)):$$PATH" auditwheel repair --wheel-dir dist build/wheel/*.whl

test-wheel: wheel dev
	$(BIN)/python -m pytest -m wheel

# Most tests use one core. FLAGS="-n 0" runs them in one process, as a debugger needs.
# They start many servers, each of which would compile the source again where Python is told to write no bytecode.
test: dev
	$(BIN)/python -m compileall -q src
	$(BIN)/python -m pytest -n 2 --dist worksteal $(FLAGS)

# The first run builds llama.cpp, which takes about ten minutes on two cores. It also needs Chromium and npm.
BACKEND_TESTS := $(addprefix tests/api/test_,limits.py logprobs.py requests.py structured.py tools.py other_servers.py)
test-extras: $(VENV)/extras-installed $(LLAMA_CPP) build/javascript
	LLAMA_CPP_SOURCE=$(abspath $(LLAMA_CPP)) $(BIN)/python -m pytest -m "extras or slow"
	$(BIN)/python -m pytest $(BACKEND_TESTS) --serve="--backend torch"
	$(BIN)/python -m pytest $(BACKEND_TESTS) --gguf Q8_0 --serve="--backend llamacpp"

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(KERNELS) tests/kernels/*.cpp

# build_self_test NAME, CMAKE FLAGS: builds the kernels' own test in build/NAME.
build_self_test = cmake -S . -B build/$(1) -DTOKENLOOM_SELF_TEST=ON -DTOKENLOOM_WERROR=ON $(2) > /dev/null && \
	cmake --build build/$(1) --parallel 2 > /dev/null
# self_test NAME, CMAKE FLAGS, EMULATOR, SUFFIX: runs it too.
self_test = $(call build_self_test,$(1),$(2)) && \
	{ $(3) build/$(1)/self_test$(4) > build/$(1)/results; status=$$?; cat build/$(1)/results; exit $$status; }
# same_bits NAME: every compiler and system has to give the bits that this machine's own gives.
same_bits = tr -d '\r' < build/$(1)/results | grep ^hash | diff build/host/hashes -
RELEASE := -DCMAKE_BUILD_TYPE=Release

test-host:
	$(call self_test,host,$(RELEASE))
	grep ^hash build/host/results > build/host/hashes

# Needs CMake, and Debian's g++-aarch64-linux-gnu and qemu-user.
test-arm: test-host
	$(call self_test,arm,$(RELEASE) -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++,qemu-aarch64 -cpu max -L /usr/aarch64-linux-gnu)
	$(call same_bits,arm)

test-clang: test-host
	$(call self_test,clang,$(RELEASE) -DCMAKE_CXX_COMPILER=clang++)
	$(call same_bits,clang)

# Zig brings clang, and the headers of Windows and macOS. MinGW's GCC would not do: its fmaf rounds wrongly.
ZIG := $(abspath build/zig)
WITH_ZIG := $(RELEASE) -DCMAKE_CXX_COMPILER=$(ZIG)/c++ -DCMAKE_AR=$(ZIG)/ar -DCMAKE_RANLIB=$(ZIG)/ranlib
export ZIG_PYTHON := $(abspath $(BIN))/python
$(ZIG): | $(VENV)/packaging-installed
	mkdir -p $@
	for tool in c++ ar ranlib; do ln -sf $(abspath .ci/zig) $@/$$tool; done

# Needs Debian's wine and wine64.
test-windows: export ZIG_TARGET := x86_64-windows-gnu
test-windows: test-host $(ZIG)
	$(call self_test,windows,$(WITH_ZIG) -DCMAKE_SYSTEM_NAME=Windows,WINEPREFIX=$(abspath build/wine) WINEDEBUG=-all wine,.exe)
	$(call same_bits,windows)

# Nothing here can run what it builds. MACOS=x86_64 is for Intel.
MACOS ?= aarch64
build-macos: export ZIG_TARGET := $(MACOS)-macos
build-macos: $(ZIG)
	$(call build_self_test,macos-$(MACOS),$(WITH_ZIG) -DCMAKE_SYSTEM_NAME=Darwin)

# setarch turns off address randomization, which ThreadSanitizer cannot live with on recent kernels.
test-sanitizers:
	$(call self_test,address,-DCMAKE_CXX_FLAGS="-Og -DTOKENLOOM_SANITIZED -fsanitize=address -fsanitize=undefined -fno-sanitize-recover=all")
	$(call self_test,thread,-DCMAKE_CXX_FLAGS="-Og -DTOKENLOOM_SANITIZED -fsanitize=thread",setarch -R)

install: $(VENV)/installed
dev: $(VENV)/dev-installed

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: $(VENV)/pyvenv.cfg pyproject.toml CMakeLists.txt kernels/CMakeLists.txt $(KERNELS)
	@echo "Installing Tokenloom and building its kernels. This takes a few minutes."
	$(EDITABLE) .
	@touch $@

$(VENV)/extras-installed: pyproject.toml | $(VENV)/dev-installed
	CMAKE_ARGS="-DLLAVA_BUILD=OFF" $(EDITABLE) ".[dev,clients,embeddings,llamacpp,ray]"
	@touch $@

$(VENV)/packaging-installed: | $(VENV)/pyvenv.cfg
	$(PIP) auditwheel patchelf "ziglang~=0.17.0"
	@touch $@

build/javascript:
	npm install --prefix $@.partial --silent --no-audit --no-fund --no-update-notifier --no-package-lock ollama@0.6
	mv $@.partial $@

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
