# Needs Python 3.11 or later, Rust and make. Everything else is installed under .venv/.
# `test-pythons` and `lint-workflows` also need micromamba, and `test-arm` Debian and rustup.
PYTHON ?= python3
PYTHONS ?= 3.10 3.11 3.12 3.13 3.14 3.15 3.14t
TOOLS := .venv/tools/bin
INTEGRATIONS := collators/test_arrow_source.py data frameworks trainer test_ray.py
# What has to do with TensorFlow, JAX or transformers 4, or with doing without torch.
WITHOUT_TORCH := collators frameworks inspection data/loader data/caching/test_fingerprints.py \
	data/caching/test_advice.py test_documentation.py test_installation.py test_trl.py
PYTEST := -m pytest -q -n 2 --dist worksteal
CONDA := micromamba create --yes --override-channels --channel conda-forge

.PHONY: demo test test-fast test-pythons test-oldest test-install fuzz lint lint-workflows format
.PHONY: bench bench-training gpu docs serve-docs build build-bench wheel clean
.PHONY: test-arm test-arm-core test-arm-python
.PRECIOUS: .venv/%/.installed .venv/python-%/bin/python

demo: build-demo
	.venv/demo/bin/python examples/demo.py

test: build-torch build-tf .venv/transformers-4/.installed
	cargo test --package fastcollate-core
	.venv/torch/bin/python $(PYTEST)
	.venv/tf/bin/python $(PYTEST) $(addprefix tests/,$(WITHOUT_TORCH))
	PYTHONPATH=$(CURDIR)/.venv/transformers-4 .venv/torch/bin/python $(PYTEST) \
		-p no:huggingface_hub tests/trainer --ignore tests/trainer/test_trl.py --ignore tests/trainer/test_online.py

# Runs the Python source in place, so only a change to the Rust source builds anything.
test-fast: .venv/torch/.installed target/in-place
	PYTHONPATH=$(CURDIR)/python .venv/torch/bin/python -m pytest -q -n 2 --fast $(ARGS)

target/in-place: Cargo.lock $(shell find rust -type f) | $(TOOLS)/uv
	$(MAKE) build-torch
	$(TOOLS)/python -m zipfile --extract target/wheel/*.whl target/wheel/unpacked
	mv target/wheel/unpacked/fastcollate/_native*.so python/fastcollate/
	touch $@

test-pythons: $(PYTHONS:%=test-python-%)

# NumPy 1.26 has wheels up to Python 3.12.
test-python-%: .venv/python-%/bin/python $(TOOLS)/uv
	rm -rf target/wheel-$*
	$(TOOLS)/maturin build --release --interpreter $< --out target/wheel-$*
	$(call test-with-numpy,2)
	$(if $(filter 3.10 3.11 3.12,$*),$(call test-with-numpy,1.26))

define test-with-numpy
$(TOOLS)/uv venv --quiet --clear --python $< .venv/numpy-$*
$(TOOLS)/uv pip install --quiet --compile-bytecode --python .venv/numpy-$* --only-binary numpy \
	--group pytest 'numpy==$(1).*' target/wheel-$*/*.whl
.venv/numpy-$*/bin/python -m pytest -q --numpy-only $(ARGS)
endef

# The tests of the integrations, with the oldest version that each extra allows.
# transformers 4 can't import its Trainer beside Keras 3, unless it is told to leave TensorFlow alone.
WITH_TF := tests/frameworks/test_batch.py tests/frameworks/test_tensorflow.py
test-oldest: build-oldest
	.venv/oldest/bin/python -m pytest -q $(WITH_TF)
	USE_TF=0 .venv/oldest/bin/python -m pytest -q $(addprefix tests/,$(INTEGRATIONS)) \
		$(addprefix --ignore=,$(WITH_TF))

test-install: wheel
	scripts/test-install.sh $(PYTHON) dist/*.whl dist/*.tar.gz git+file://$(CURDIR)

test-arm: test-arm-core test-arm-python

ARM := aarch64-unknown-linux-gnu
test-arm-core test-arm-python: .venv/arm/.installed .venv/zig/.installed
test-arm-core test-arm-python: export CARGO_ZIGBUILD_PYTHON_PATH := $(CURDIR)/.venv/zig/bin/python

# Only optimized code is vectorized.
test-arm-core:
	rustup target add $(ARM)
	cargo test --release --package fastcollate-core --target $(ARM) \
		--config 'target.$(ARM).linker="scripts/arm-linker.sh"' \
		--config 'target.$(ARM).runner=".venv/arm/bin/qemu"'

test-arm-python:
	rustup target add $(ARM)
	rm -rf target/wheel-arm
	$(TOOLS)/maturin build --release --locked --zig --compatibility manylinux2014 --target $(ARM) \
		--interpreter python3.11 --out target/wheel-arm
	$(TOOLS)/uv pip install --quiet --python .venv/arm --only-binary :all: --group pytest \
		--reinstall-package fastcollate target/wheel-arm/*.whl
	.venv/arm/bin/python -m pytest -q --numpy-only --emulated $(ARGS)

fuzz:
	$(MAKE) -C fuzz

lint: .venv/torch/.installed
	cargo fmt --check
	cargo fmt --check --manifest-path fuzz/Cargo.toml
	PYO3_PYTHON=$(CURDIR)/.venv/torch/bin/python cargo clippy --all-targets -- -D warnings
	cargo clippy --manifest-path fuzz/Cargo.toml --target-dir target -- -D warnings
	.venv/torch/bin/ruff check
	.venv/torch/bin/ruff format --check
	.venv/torch/bin/mypy
	PYTHONPATH=python .venv/torch/bin/lint-imports --no-cache

lint-workflows: .venv/actionlint/bin/actionlint
	$< -shellcheck $(<D)/shellcheck
	$(<D)/shellcheck scripts/*.sh

docs: .venv/docs/.installed
	PATH=$(CURDIR)/.venv/docs/bin:$$PATH mkdocs build

serve-docs: .venv/docs/.installed
	PATH=$(CURDIR)/.venv/docs/bin:$$PATH mkdocs serve

format: .venv/torch/.installed
	cargo fmt
	cargo fmt --manifest-path fuzz/Cargo.toml
	.venv/torch/bin/ruff check --fix-only
	.venv/torch/bin/ruff format

bench: build-bench
	.venv/torch/bin/python -m pytest -q benches --ignore benches/test_training.py \
		--benchmark-quiet $(ARGS)

bench-training: build-bench
	.venv/torch/bin/python -m pytest -q benches/test_training.py $(ARGS)

# For a machine that has its own torch: it installs, builds and downloads nothing.
gpu:
	$(PYTHON) -c 'import fastcollate, torch; torch.cuda.init()'
	HF_HUB_OFFLINE=1 $(PYTHON) -m pytest -q tests/cuda benches/test_cuda.py \
		benches/test_gpu_training.py --benchmark-quiet $(ARGS)

build-bench: build-torch
	$(TOOLS)/uv pip install --quiet --python .venv/torch --group bench

# zig links against glibc 2.17, the oldest that Rust supports, whatever this system has.
ifeq ($(shell uname),Linux)
wheel: .venv/zig/.installed
wheel: export CARGO_ZIGBUILD_PYTHON_PATH := $(CURDIR)/.venv/zig/bin/python
wheel: PORTABLE := --zig --compatibility manylinux2014
endif
wheel: $(TOOLS)/uv
	rm -rf dist
	$(TOOLS)/maturin build --release --locked $(PORTABLE) --interpreter $(PYTHON) --out dist
	$(TOOLS)/maturin sdist --out dist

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

# Without trl, which needs newer versions of the others. The bounds are pinned first, since the
# resolver would rather raise one than go back on a dependency that it has already chosen.
OLDEST := $(addprefix --extra=,torch tensorflow jax trainer arrow datasets cache ray)
.venv/oldest/.installed: pyproject.toml $(TOOLS)/uv
	$(TOOLS)/uv venv --quiet --clear --python $(TOOLS)/python $(@D)
	$(TOOLS)/uv pip compile --quiet --python $(@D) pyproject.toml $(OLDEST) --no-deps \
		--resolution lowest --no-emit-package numpy --output-file $(@D)/bounds.txt
	$(TOOLS)/uv pip install --quiet --compile-bytecode --python $(@D) -r pyproject.toml $(OLDEST) \
		--constraints $(@D)/bounds.txt --group test
	touch $@

.venv/arm/.installed: scripts/arm-environment.sh
	$< $(@D)
	touch $@

.venv/%/.installed: pyproject.toml $(TOOLS)/uv
	$(TOOLS)/uv venv --quiet --allow-existing --python $(TOOLS)/python $(@D)
	$(TOOLS)/uv pip install --quiet --compile-bytecode --python $(@D) --group $*
	touch $@

.venv/python-%/bin/python:
	$(CONDA) --prefix $(CURDIR)/.venv/python-$* \
		$(if $(filter %t,$*),python-freethreading=$(*:t=),python=$*)

.venv/actionlint/bin/actionlint:
	$(CONDA) --prefix $(CURDIR)/.venv/actionlint actionlint shellcheck

$(TOOLS)/uv:
	$(PYTHON) -m venv .venv/tools
	$(TOOLS)/pip install --quiet uv maturin
