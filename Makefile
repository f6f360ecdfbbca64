# Each target sets up its own virtual environment, so all it needs is Python 3.11 or later.
PYTHON ?= python3

.PHONY: demo test oracles lint bench gpt2 smollm clean
.PRECIOUS: .venv-%/ready

demo: .venv-demo/ready
	.venv-demo/bin/python examples/demo.py

test: .venv-test/ready
	.venv-test/bin/python -m pytest -q -rfEs -n auto --maxprocesses 4

# mpi4py's wheel looks for MPICH's library under a name that Debian does not give it.
oracles: .venv-oracles/ready
	for library in /usr/lib/*/libmpich.so.12; do [ ! -e $$library ] || ln -sf $$library .venv-oracles/lib/libmpi.so.12; done
	LD_LIBRARY_PATH=$(CURDIR)/.venv-oracles/lib:$$LD_LIBRARY_PATH \
		.venv-oracles/bin/python -m pytest -q -n auto --maxprocesses 4 tests/oracles

lint: .venv-lint/ready
	.venv-lint/bin/ruff check .
	.venv-lint/bin/ruff format --check .
	.venv-lint/bin/mypy --strict fusetrace
	.venv-lint/bin/lint-imports

bench: .venv-bench/ready
	.venv-bench/bin/python benchmarks/run.py
	.venv-bench/bin/python benchmarks/products.py
	.venv-bench/bin/python benchmarks/overheads.py
	.venv-bench/bin/python benchmarks/loops.py
	.venv-bench/bin/python benchmarks/loops.py --gradients
	.venv-bench/bin/python benchmarks/inference.py
	.venv-bench/bin/python benchmarks/encoder.py

gpt2: .venv-examples/ready
	.venv-examples/bin/python examples/gpt2.py
	.venv-examples/bin/python examples/gpt2_library.py

smollm: .venv-examples/ready
	.venv-examples/bin/python examples/smollm_library.py

.venv-%/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check -e '.$(if $(filter demo,$*),,[$*])'
	touch $@

clean:
	rm -rf .venv-* build *.egg-info
