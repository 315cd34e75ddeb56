name: CI

on:
  push:
    branches: [main]
  pull_request:

jobs:
  ci:
    runs-on: ubuntu-latest
    strategy:
      matrix:
        python: ["3.11", "3.13"]
    env:
      # PyTorch's CPU build, without gigabytes of CUDA.
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: .ci/run

  peers:
    name: AWS's kernels in our simulator
    runs-on: ubuntu-latest
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: echo "NKI_KERNELS_PEERS=$RUNNER_TEMP/peers" >> "$GITHUB_ENV"
      - uses: actions/cache@v4
        with:
          path: ${{ runner.temp }}/peers
          # That file pins the commits.
          key: peers-${{ hashFiles('bench/peers.py') }}
      - run: python3 -m bench.peers "$NKI_KERNELS_PEERS" aws-neuron-sdk nki-library
      - run: python3 run.py test tests/peers -m "slow or not slow"
