name: nox
description: Run one nox session under one Python, including its slow tests.
inputs:
  session:
    description: The session's name.
    required: true
  python:
    description: The Python version.
    default: "3.12"
runs:
  using: composite
  steps:
    - uses: actions/setup-python@v6
      with:
        python-version: ${{ inputs.python }}
    - shell: bash
      env:
        SESSION: ${{ inputs.session }}
      run: |
        python -m pip install --quiet "nox[uv]"
        python -m nox --session "$SESSION" -- -m ""
