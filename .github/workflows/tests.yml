name: tests
on: [push, pull_request]
permissions:
  contents: read
env:
  OMP_NUM_THREADS: "1"
jobs:
  # The tests that need no fork, signal or compiler. `.ci/run` has all the others, and needs Linux.
  systems:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
        versions:
          - { python: "3.11", packages: "'torch==2.1.*' 'numpy<2'" }
          - { python: "3.13", packages: "torch" }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.versions.python }}
      - run: pip install ${{ matrix.versions.packages }} -e ".[test]"
      - run: gradsafe doctor
      - run: gradsafe run examples/demo.py
      - run: >-
          pytest -q -n auto tests/bytecode tests/cli/test_other_systems.py tests/core/test_baseline.py
          tests/core/test_functions.py tests/core/test_mutations.py tests/core/test_old_graphs.py
          tests/core/test_recomputations.py tests/core/test_step_order.py tests/report/test_job_files.py
