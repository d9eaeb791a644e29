#!/bin/sh
# Links for aarch64 with zig. maturin drops the options of rustc's that zig doesn't know.
exec "$(dirname "$0")/../.venv/tools/bin/maturin" zig cc -- -target aarch64-linux-gnu "$@"
