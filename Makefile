BIN := .venv/bin
# Made last, so that an install that was cut short is finished rather than trusted.
INSTALLED := .venv/installed

.PHONY: demo test lint docs install

# The demo is resumed if it has run before; delete demo/ to see it from the beginning.
demo: $(INSTALLED)
	test -f demo/config.toml || $(BIN)/campaign init quickstart demo
	if test -d demo/run; then $(BIN)/campaign resume demo/config.toml; else $(BIN)/campaign start demo/config.toml; fi

test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(INSTALLED)
	$(BIN)/python docs/keys.py >docs/keys.md

install: $(INSTALLED)

$(INSTALLED): requirements.txt pyproject.toml .python-version
	@scripts/make-venv
	$(BIN)/python -m pip install --requirement requirements.txt
	$(BIN)/python -m pip install --no-deps --editable .
	touch $@
