PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint docs commands bench

demo: $(VENV)/.base
	mkdir -p demo
	$(BIN)/python -c "import tiderl; business = tiderl.examples.Retention(customers=10_000); \
		[business.week().write_csv(f'demo/week{week}.csv') for week in range(1, 10)]"
	$(BIN)/tiderl update "demo/week*.csv" --discount 0.95 --column "features=*" --column terminated=left \
		--save demo/policy.json --report demo/report.html
	$(BIN)/tiderl plan tiger --plot demo/plan.png
	$(BIN)/tiderl optimum antibiotics --plot demo/optimum.png
	@echo "The report and the figures are in demo/."

test: $(VENV)/.dev
	$(BIN)/pytest --numprocesses=auto --dist=worksteal

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check src tests benchmarks docs/*.py
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.dev
	$(BIN)/mkdocs build --strict --quiet

commands: $(VENV)/.base
	$(BIN)/python docs/write_commands.py

bench: $(VENV)/.bench
	$(BIN)/python benchmarks/run.py $(ONLY)

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	touch $@

# CVXPY requires OSQP, which has no wheel for Python 3.15 and which the tests do not use.
# The dev extra lists its other requirements.
$(VENV)/.dev: $(VENV)/.base
	$(BIN)/pip install --quiet --editable ".[dev]"
	$(BIN)/pip install --quiet --no-deps cvxpy
	touch $@

$(VENV)/.bench: $(VENV)/.base
	$(BIN)/pip install --quiet --editable ".[bench]"
	touch $@
