name: checks

on:
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  packages:
    runs-on: ubuntu-latest
    outputs:
      names: ${{ steps.list.outputs.names }}
    steps:
      - uses: actions/checkout@v6
      - id: list
        working-directory: packages
        run: echo "names=$(jq --null-input --compact-output '$ARGS.positional' --args -- *)" >> "$GITHUB_OUTPUT"

  tests:
    needs: packages
    runs-on: ubuntu-latest
    timeout-minutes: 20
    strategy:
      fail-fast: false
      matrix:
        package: ${{ fromJSON(needs.packages.outputs.names) }}
        python: ["3.10", "3.11", "3.12", "3.13"]
    steps:
      - uses: actions/checkout@v6
      - if: matrix.package == 'io-petastorm-adaptor'
        run: |
          python3 integration_tests/fetch_fixtures.py "$RUNNER_TEMP/fixtures"
          echo "EXTERNAL_FIXTURES=$RUNNER_TEMP/fixtures" >> "$GITHUB_ENV"
      - uses: ./.github/actions/nox
        with:
          session: tests(${{ matrix.package }})
          python: ${{ matrix.python }}

  repository:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    strategy:
      fail-fast: false
      matrix:
        session: [lint, docs, install, lowest, petastorm, ecosystem, integration-standin]
    steps:
      - uses: actions/checkout@v6
        with:
          fetch-depth: 0 # pip cannot install from a shallow clone.
      - uses: ./.github/actions/nox
        with:
          session: ${{ matrix.session }}
          # Petastorm's pins and our lower bounds have no wheels for the newest Pythons.
          python: "3.11"

  torchvision:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v6
      - uses: mamba-org/setup-micromamba@v2
      - uses: ./.github/actions/nox
        with:
          session: torchvision

  integration:
    needs: tests
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v6
      - uses: ./.github/actions/nox
        with:
          session: integration
