# This workflow has been checked with actionlint, and has not yet run.
name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, windows-latest, macos-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - name: Install the small torch, without CUDA
        if: runner.os == 'Linux'
        run: >-
          python -m pip install torch --no-deps --constraint constraints.txt
          --index-url https://download.pytorch.org/whl/cpu
      - run: python -m pip install --constraint constraints.txt --editable ".[dev]"
      - run: python -m pytest --numprocesses 3 --dist loadscope --no-loadscope-reorder
