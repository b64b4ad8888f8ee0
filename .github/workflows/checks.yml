name: Checks

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  host:
    name: ${{ matrix.session }}
    runs-on: ubuntu-latest
    timeout-minutes: 20
    strategy:
      fail-fast: false
      matrix:
        include:
          - { session: lint, python: "3.11" }
          - { session: types, python: "3.11" }
          - { session: docs, python: "3.11" }
          - { session: package, python: "3.11" }
          - { session: torch, python: "3.11" }
          - { session: torch_newest, python: "3.11" }
          - { session: lowest, python: "3.11" }
          - { session: uncompiled, python: "3.11" }
          - { session: tests-3.11, python: "3.11" }
          - { session: tests-3.12, python: "3.12" }
          - { session: tests-3.13, python: "3.13" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Install what the tests compile against, dissect with and talk to
        if: startsWith(matrix.session, 'tests') || matrix.session == 'uncompiled'
        run: |
          sudo apt-get update -qq
          sudo DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends \
            libibverbs-dev librdmacm-dev mpich openmpi-bin redis-tools tshark
      - run: pip install 'nox[uv]'
      - run: nox --error-on-missing-interpreters -s ${{ matrix.session }}
        env:
          UV_TORCH_BACKEND: cpu

  wheels:
    name: wheels-${{ matrix.python }}
    runs-on: ubuntu-latest
    timeout-minutes: 10
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12", "3.13", "3.14"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: pip install 'nox[uv]'
      - run: nox --error-on-missing-interpreters -s wheels-${{ matrix.python }}
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.python }}
          path: dist/*.whl
          if-no-files-found: error

  lab:
    name: ${{ matrix.session }}
    runs-on: ubuntu-latest
    # The lab builds its guest from Debian 12's packages.
    container: python:3.11-bookworm
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        session: [lab, coverage]
    steps:
      - uses: actions/checkout@v4
      - run: apt-get update -qq && apt-get install -qq --no-install-recommends libibverbs-dev librdmacm-dev
      - run: pip install 'nox[uv]'
      - run: nox -s ${{ matrix.session }}
