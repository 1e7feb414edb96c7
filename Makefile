# Each target sets up .venv by itself. It needs Python 3.11 or later, and a C++ compiler where there is no GPU.
PYTHON ?= python3
VENV ?= .venv
JOBS ?= 2

RUN := $(VENV)/bin/python
INSTALL := $(RUN) -m pip install --quiet --disable-pip-version-check --editable
# With an NVIDIA driver, kernels run on the GPU through NVRTC, which comes as wheels.
GPU := $(shell $(PYTHON) -c "import ctypes; c = ctypes.CDLL('libcuda.so.1'); v = ctypes.c_int(); \
	c.cuInit(0) or c.cuDriverGetVersion(ctypes.byref(v)) or print('nvrtc' + '-cu12' * (v.value < 13000))" 2>/dev/null)

.PHONY: demo test test-oldest-nvrtc lint clean
# Two installs into one environment must not overlap.
.NOTPARALLEL:

demo: $(VENV)/.has-package $(GPU:%=$(VENV)/.has-%)
	$(RUN) examples/logsumexp.py

# Many tests start a process, and where PYTHONDONTWRITEBYTECODE is set each would compile the package anew.
test: $(VENV)/.has-dev $(GPU:%=$(VENV)/.has-%)
	$(RUN) -m compileall -q looprules benchmarks
	$(RUN) -m pytest -n $(JOBS) --dist worksteal $(ARGS)

# The lower bounds of the extra nvrtc-cu12, in a folder of their own.
OLDEST := $(abspath $(VENV))/oldest-nvrtc
test-oldest-nvrtc: $(VENV)/.has-dev
	$(RUN) -m pip install --quiet --disable-pip-version-check --no-deps --upgrade --target $(OLDEST) \
		cuda-bindings==12.8.0 nvidia-cuda-nvrtc-cu12==12.4.127 nvidia-cuda-runtime-cu12==12.4.127
	PYTHONPATH=$(OLDEST) $(RUN) -c "from cuda.bindings import nvrtc; assert nvrtc.nvrtcVersion()[1:] == (12, 4)"
	PYTHONPATH=$(OLDEST) $(RUN) -m pytest -n $(JOBS) --all-targets tests/golden/test_nvrtc.py

lint: $(VENV)/.has-dev
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy

clean:
	rm -rf $(VENV) build dist *.egg-info .hypothesis .mypy_cache .pytest_cache .ruff_cache

# A stamp is written last, so an install that was interrupted is done again.
$(VENV)/.has-pip:
	@$(PYTHON) -c "import sys; sys.exit(sys.version_info < (3, 11) and 'looprules needs Python 3.11 or later: try make PYTHON=python3.12')"
	$(PYTHON) -m venv $(VENV)
	@touch $@

$(VENV)/.has-package: pyproject.toml $(VENV)/.has-pip
	$(INSTALL) .
	@touch $@

$(VENV)/.has-dev $(VENV)/.has-nvrtc $(VENV)/.has-nvrtc-cu12: $(VENV)/.has-%: pyproject.toml $(VENV)/.has-pip
	$(INSTALL) '.[$*]'
	@touch $@ $(VENV)/.has-package
