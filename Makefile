# Needs Python 3.11 or later, Rust and make. Everything else is installed under .venv/.
PYTHON ?= python3
TOOLS := .venv/tools/bin

.PHONY: demo test lint format bench build wheel clean
.PRECIOUS: .venv/%/.installed

demo: build-demo
	.venv/demo/bin/python examples/demo.py

test: build-torch build-tf .venv/transformers-4/.installed
	cargo test --package fastcollate-core
	.venv/torch/bin/python -m pytest -q -n 2
	.venv/tf/bin/python -m pytest -q -n 2
	PYTHONPATH=$(CURDIR)/.venv/transformers-4 .venv/torch/bin/python -m pytest -q -n 2 \
		-p no:huggingface_hub tests/trainer --ignore tests/trainer/test_trl.py

lint: .venv/torch/.installed
	cargo fmt --check
	PYO3_PYTHON=$(CURDIR)/.venv/torch/bin/python cargo clippy --all-targets -- -D warnings
	.venv/torch/bin/ruff check
	.venv/torch/bin/ruff format --check
	.venv/torch/bin/mypy

format: .venv/torch/.installed
	cargo fmt
	.venv/torch/bin/ruff check --fix-only
	.venv/torch/bin/ruff format

bench: build-torch
	$(TOOLS)/uv pip install --quiet --python .venv/torch --group bench
	.venv/torch/bin/python -m pytest -q benches --benchmark-quiet $(ARGS)

wheel: $(TOOLS)/uv
	$(TOOLS)/maturin build --release --interpreter $(PYTHON) --out dist

clean:
	rm -rf .venv target dist

# All the environments share one interpreter, so one build serves them.
build: $(TOOLS)/uv
	rm -rf target/wheel
	$(TOOLS)/maturin build --release --interpreter $(TOOLS)/python --out target/wheel

build-%: .venv/%/.installed build
	$(TOOLS)/uv pip install --quiet --compile-bytecode --python .venv/$* \
		--reinstall-package fastcollate target/wheel/*.whl

# No environment, but packages that go before those of the one with torch. pytest still
# finds the newer huggingface_hub's plugin there, so `test` turns it off.
.venv/transformers-4/.installed: .venv/torch/.installed
	$(TOOLS)/uv pip install --quiet --compile-bytecode --python .venv/torch --target $(@D) \
		--no-deps 'transformers==4.57.*' 'tokenizers==0.22.*' 'huggingface_hub<1' 'datasets==5.0.*'
	$(TOOLS)/uv pip install --quiet --compile-bytecode --python .venv/torch --target $(@D) httpx
	touch $@

.venv/%/.installed: pyproject.toml $(TOOLS)/uv
	$(TOOLS)/uv venv --quiet --allow-existing --python $(TOOLS)/python $(@D)
	$(TOOLS)/uv pip install --quiet --compile-bytecode --python $(@D) --group $*
	touch $@

$(TOOLS)/uv:
	$(PYTHON) -m venv .venv/tools
	$(TOOLS)/pip install --quiet uv maturin
