PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint gpu-check

demo: .venv/.installed
	$(BIN)/python train_vqvae.py --n_gpu 2

# More workers than cores, since the watchdog's tests mostly wait.
test: .venv/.installed-dev
	$(BIN)/python -m pytest -n 3 --dist worksteal $(ARGS)

gpu-check: .venv/.installed-check
	PYTHONPATH=. $(BIN)/python tests/gpu_check.py $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy __init__.py

.venv/.installed: requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -r requirements.txt
	touch $@

.venv/.installed-check: .venv/.installed
	$(BIN)/pip install pytest pytest-xdist psutil
	touch $@

.venv/.installed-dev: requirements-dev.txt .venv/.installed
	$(BIN)/pip install -r requirements-dev.txt
	touch $@
