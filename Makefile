PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet
# With USE_UV=1 the extras install faster. uv does not read pip's settings, so it is told the index.
PIP_INDEX = $(or $(PIP_INDEX_URL),$(shell $(BIN)/python -m pip config get global.index-url 2>/dev/null))
UV = $(if $(PIP_INDEX),UV_DEFAULT_INDEX='$(PIP_INDEX)') $(BIN)/uv pip install --quiet --python $(BIN)/python

# The driver's CUDA version picks the builds of torch and CuPy. With no GPU it is empty.
CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA Version: \([0-9]*\).*/\1/p')
TORCH := torch==2.13.0
TORCH_INDEX := https://download.pytorch.org/whl
NATIVE := $(wildcard native/*.* native/*/*.[ch])

.PHONY: demo dev test lint clean

demo: $(VENV)/.demo
	@$(BIN)/freeride demo

dev: $(VENV)/.dev $(VENV)/old-deepspeed $(VENV)/cuda-headers

# The tests start hundreds of processes, and where Python may not write bytecode each would compile the package again.
test: dev
	@$(BIN)/python -m compileall -q freeride bench
	tests/run $(BIN)/pytest --durations 10 -m 'not exhaustive$(if $(SLOW),, and not slow)'

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# torch goes in first, or the extras would pull its CUDA build, of several GB, onto any machine.
$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
ifeq ($(CUDA),)
	$(PIP) '$(TORCH)+cpu' 2>/dev/null || $(PIP) '$(TORCH)+cpu' --index-url $(TORCH_INDEX)/cpu
else ifeq ($(CUDA),12)
	$(PIP) '$(TORCH)' --index-url $(TORCH_INDEX)/cu126
else
	$(PIP) '$(TORCH)'
endif
	@touch $@

$(VENV)/.demo $(VENV)/.dev: $(VENV)/.%: $(VENV)/.torch pyproject.toml $(NATIVE)
	$(if $(USE_UV),@$(PIP) uv && $(UV) $(EDITABLE) || )$(PIP) $(EDITABLE)
	@touch $@

# One test runs the hooks under it.
$(VENV)/old-deepspeed: | $(VENV)/.dev
	$(PIP) --no-deps --no-build-isolation --target $@ deepspeed==0.15.4

# Tests compare the gate and the guard with them. The version is KNOWN_CUDA_VERSION, and torch may need another.
$(VENV)/cuda-headers: | $(VENV)/.dev
	$(PIP) --no-deps --target $@ nvidia-cuda-runtime==13.5.76

COMMA := ,
EDITABLE = --editable '.[$*$(if $(CUDA),$(COMMA)cuda$(CUDA))]'

clean:
	rm -rf $(VENV) build dist *.egg-info freeride/_native
