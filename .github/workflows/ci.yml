name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  pin:
    name: At the pin
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # The runtime is compiled for the runner's processor, so it is not cached.
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/huggingface
            ~/.cache/pip
            ~/.cache/portkit/llama.cpp
          key: downloads-${{ hashFiles('constraints.txt', 'pyproject.toml', 'ported_models/*/port.toml') }}
      - run: bash .ci/run

  systems:
    name: On ${{ matrix.system }}
    strategy:
      fail-fast: false
      matrix:
        system: [windows-latest, macos-latest, ubuntu-24.04-arm]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python -m pip install --constraint constraints.txt .
      - name: Convert, from a folder with spaces and accents
        run: python tests/platforms/smoke.py
      - name: Compile the runtime, quantize to a locked hash, and verify
        run: python tests/platforms/smoke.py --compile
      - run: portkit reproduce gpt2

  wheel:
    name: Wheel for ${{ matrix.system }}
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-22.04, windows-latest, macos-latest]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 120
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python -m pip install --constraint constraints.txt . build hatchling
      - name: Build it, as `make wheel` does
        run: python -m build --wheel --no-isolation
        env:
          HATCH_BUILD_HOOKS_ENABLE: "true"
      - run: python -m pip install --force-reinstall --no-deps dist/*.whl
      - name: Quantize to a locked hash and prove it, with no compiler and an empty cache
        run: python tests/platforms/smoke.py --compile
        env:
          CC: none
          CXX: none
          PORTKIT_CACHE: ${{ runner.temp }}/empty
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.system }}
          path: dist/*.whl

  head:
    name: Against upstream's head
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    continue-on-error: true
    runs-on: ubuntu-latest
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make install
      - name: Move the pin, and report on the patches, the locks and the architectures
        run: |
          head=$(git ls-remote https://github.com/ggml-org/llama.cpp HEAD | cut -f1)
          .venv/bin/portkit upstream pin "$head" --force
      - run: make test ARGS="tests/patches tests/checkpoint tests/wrappers tests/quantization"
