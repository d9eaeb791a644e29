# Fuzzes under AddressSanitizer, on Linux. docs/internals/developing.md says what each target checks.
PYTHON ?= python3
SECONDS ?= 600
TARGETS ?= kernels planner rows arrow tensors

HOST := $(shell rustc --print host-tuple)
# Sanitizers are an unstable option, which this lets a stable compiler take.
export RUSTC_BOOTSTRAP := 1
export PATH := $(PATH):$(CURDIR)/.venv/bin

OPTIONS = -max_total_time=$(SECONDS) -timeout=120 -max_len=2048 -len_control=0 \
	-print_final_stats=1 -print_funcs=0 -artifact_prefix=artifacts/$@/
# Runs a fuzzer; then prints its coverage and executions, or what it found.
LOGGED = > artifacts/$@/log 2>&1 && grep -E 'Loaded . modules|DONE|^Done' artifacts/$@/log \
	|| { tail -n 80 artifacts/$@/log; false; }

.PHONY: all kernels planner rows arrow tensors extension
all: $(TARGETS)

kernels planner: | .venv/bin/cargo-fuzz
	mkdir -p corpus/$@ artifacts/$@
	cargo fuzz run --fuzz-dir . --debug-assertions --codegen-units 16 $@ -- $(OPTIONS) $(LOGGED)

# The extension takes the sanitizer's runtime from atheris. CPython frees too little at exit for
# the leak check to be of use. The sanitizer lets torch throw only if C++'s library is there first.
tensors: .venv/.torch-installed
rows arrow tensors: extension
	mkdir -p corpus/$@ artifacts/$@
	LD_PRELOAD="$$(echo $(CURDIR)/.venv/lib/*/site-packages/asan_with_fuzzer.so) libstdc++.so.6" \
	ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:malloc_context_size=5 \
	PYTHONMALLOC=malloc ARROW_DEFAULT_MEMORY_POOL=system OMP_NUM_THREADS=1 \
	PYTHONPATH=target/package:../tests \
	.venv/bin/python python_targets.py $@ $(OPTIONS) -rss_limit_mb=4096 corpus/$@ $(LOGGED)

COVERAGE := -Cpasses=sancov-module $(addprefix -Cllvm-args=-sanitizer-coverage-, \
	level=3 inline-8bit-counters pc-table)

extension: .venv/.installed
	PYO3_BUILD_EXTENSION_MODULE=1 PYO3_PYTHON=$(CURDIR)/.venv/bin/python \
	CARGO_PROFILE_DEV_OPT_LEVEL=1 CARGO_PROFILE_DEV_DEBUG=line-tables-only \
	RUSTFLAGS="-Zsanitizer=address $(COVERAGE)" \
	cargo build --quiet --manifest-path ../rust/bindings/Cargo.toml --target $(HOST) \
		--target-dir target/extension
	rm -rf target/package && mkdir -p target/package
	cp -R ../python/fastcollate target/package/
	rm -f target/package/fastcollate/*.so
	cp target/extension/$(HOST)/debug/lib_native.so target/package/fastcollate/_native.so

.venv/.installed:
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet atheris numpy pyarrow
	touch $@

.venv/.torch-installed: .venv/.installed
	.venv/bin/pip install --quiet torch
	touch $@

.venv/bin/cargo-fuzz:
	cargo install --quiet --locked --debug --root .venv cargo-fuzz
