PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: run test test-lowest lint

run: $(VENV)/.runtime
	$(BIN)/python -m torchlmdp.train +exp=sparse

test: $(VENV)/.dev
	$(BIN)/python -m pytest -q -n 2 --dist worksteal

# Each dependency at its lowest declared version. Stable-Baselines3 and TorchRL need a newer torch,
# so the tests that import them are left out.
test-lowest: $(VENV)-lowest/.dev
	$(VENV)-lowest/bin/python -m pytest -q -n 2 \
		$$(grep -rlE 'stable_baselines3|torchrl|sb3' tests --include 'test_*.py' | sed 's/^/--ignore=/')

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The tested torch goes in first, or pip would pick the newest.
$(VENV)/.runtime: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.runtime
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

$(VENV)-lowest/.dev: pyproject.toml
	$(PYTHON) -m venv $(@D)
	sed -n '/^dependencies/,/^]/s/.*"\(.*\)>=\(.*\)",/\1==\2/p' pyproject.toml > $(@D)/lowest.txt
	$(@D)/bin/pip install --quiet --constraint $(@D)/lowest.txt --editable ".[test]"
	touch $@
