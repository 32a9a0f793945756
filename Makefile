# Each target sets up what it needs. They use the active Python if it has torch, and otherwise make .venv.
#
#   make demo        multiply, check and time
#   make test        run the tests (pass options to pytest in ARGS)
#   make test-slow   run the tests that take minutes
#   make lint        check style and types
#   make format      apply the formatters
#   make clean       delete what the build made, except .venv and third-party/

# The interpreter to use if it has torch, or else to make .venv from.
PYTHON ?= python3

# What a new .venv gets. With no GPU this is what CI tests, and pip takes torch's small CPU build if it is offered one.
HAS_GPU = $(shell nvidia-smi -L 2>/dev/null)
TORCH ?= $(if $(HAS_GPU),torch,torch==2.13.0 cuda-toolkit[nvrtc]==13.0.*)

HAS_TORCH := -c 'import importlib.util, sys; sys.exit(importlib.util.find_spec("torch") is None)'
ifeq ($(shell "$(PYTHON)" $(HAS_TORCH) && echo yes),yes)
    RUN := "$(PYTHON)"
    # The user's own environment may have another deep_gemm installed, which must stay.
    DEVELOP := PYTHON=$(RUN) ./develop.sh --no-link
else
    RUN := .venv/bin/python
    DEVELOP := PYTHON=$(RUN) ./develop.sh
    ENVIRONMENT := .venv
endif

TOOLKITS := "$$DG_JIT_NVCC_COMPILER" nvcc "$$CUDA_HOME/bin/nvcc" "$$CUDA_PATH/bin/nvcc" /usr/local/cuda/bin/nvcc
NVCC_EXTRA = $(if $(shell for nvcc in $(TOOLKITS); do command -v "$$nvcc"; done),,nvcc)
NATIVE_SOURCES = $(shell find csrc deep_gemm/include/deep_gemm tests -regex '.*\.\(c\|cpp\|cu\|cuh\|h\|hpp\)')
# clang-format's wheel installs a program, which is on PATH only in an activated environment.
CLANG_FORMAT := $(RUN) -c 'import clang_format; clang_format.clang_format()'

# Programs that the tests start must import this checkout too.
export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))

.PHONY: demo test test-slow lint format clean .venv

demo: $(ENVIRONMENT)
	$(DEVELOP) plot $(NVCC_EXTRA)
	$(RUN) -m deep_gemm demo

test-slow: SELECTION := -m slow
test test-slow: $(ENVIRONMENT)
	$(DEVELOP) test $(NVCC_EXTRA)
	$(RUN) -m pytest $(SELECTION) $(ARGS)

lint: $(ENVIRONMENT)
	$(RUN) -m build_support.prepare lint
	$(RUN) -m ruff check
	$(RUN) -m ruff format --check
	@$(CLANG_FORMAT) --dry-run --Werror $(NATIVE_SOURCES)
	$(RUN) -m mypy

format: $(ENVIRONMENT)
	$(RUN) -m build_support.prepare lint
	$(RUN) -m ruff check --fix-only
	$(RUN) -m ruff format
	@$(CLANG_FORMAT) -i $(NATIVE_SOURCES)

clean:
	rm -rf build dist deep_gemm.egg-info deep_gemm/_C.*.so

.venv:
	@test -x .venv/bin/pip || "$(PYTHON)" -m venv .venv
	@.venv/bin/python $(HAS_TORCH) || .venv/bin/python -m pip install $(foreach requirement,$(TORCH),'$(requirement)')
