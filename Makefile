# Each target sets up .venv first. With PYTHON=... it uses that interpreter as it is instead.
VENV ?= .venv
ifeq ($(origin PYTHON), undefined)
PYTHON := $(VENV)/bin/python
needs = $(VENV)/.has-$(1)
endif

.PHONY: demo test lint bench gpu-check

demo: $(call needs,interpreter)
	$(PYTHON) -m rope_triton check

# Triton either interprets or compiles for the life of a process, so the launcher has its own run.
test: $(call needs,test)
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest -q -n auto --maxprocesses 12 --dist worksteal --ignore tests/test_launcher.py $(ARGS)
	TRITON_INTERPRET=0 $(PYTHON) -m pytest -q -n auto --maxprocesses 12 --dist worksteal tests/test_launcher.py

lint: $(call needs,test) $(call needs,lint)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(PYTHON) -c 'from importlinter.cli import lint_imports_command as lint; lint()'

bench: $(call needs,bench)
	$(PYTHON) -m bench $(ARGS)

gpu-check: $(call needs,test) $(call needs,bench)
	$(PYTHON) -m bench.gpu_check $(ARGS)

$(VENV)/.has-%: pyproject.toml
	test -x $(PYTHON) || python3 -m venv $(VENV)
	$(PYTHON) -m pip install --quiet --editable ".[$*]" $(PINS)
	touch $@
