# Builds the wheels and the sdist, tries each, and keeps them with the run. It publishes nothing.
name: Wheels

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: wheels-${{ github.ref }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash

jobs:
  wheel:
    name: ${{ matrix.runner }}, Python ${{ matrix.python }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, macos-15-intel, windows-2025]
        python: ["3.10", "3.11", "3.12", "3.13", "3.14", "3.15", "3.14t"]
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - name: Build against glibc 2.17
        if: runner.os == 'Linux'
        run: make wheel PYTHON=python
      - name: Build
        if: runner.os != 'Linux'
        run: |
          python -m pip install maturin
          maturin build --release --locked --interpreter python --out dist
      - name: Pad, mask and pack
        run: |
          python -m pip install --only-binary :all: dist/*.whl
          python -I scripts/smoke.py
      # Some of these tests fork, or limit the address space.
      - name: Run the tests that need only NumPy
        if: runner.os == 'Linux'
        run: |
          python -m pip install --upgrade pip
          python -m pip install --group pytest
          python -m pytest -q --numpy-only
      - uses: actions/upload-artifact@v6
        with:
          name: wheel-${{ matrix.runner }}-${{ matrix.python }}
          path: dist/*.whl
          if-no-files-found: error

  sdist:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Build
        run: |
          python -m pip install maturin
          maturin sdist --out dist
      - name: Install it, then pad, mask and pack
        run: scripts/test-install.sh python dist/*.tar.gz
      - uses: actions/upload-artifact@v6
        with:
          name: sdist
          path: dist/*.tar.gz
          if-no-files-found: error
