"""Other projects' files, which `integration_tests/fetch_fixtures.py` puts in EXTERNAL_FIXTURES.

data/external.json lists each one's origin and row count. A `digest` is `compute_row_digest` of the
rows that another reader returned: DuckDB for tables, and Petastorm for its first 20 rows by id.
"""

import datetime
import hashlib
import json
import os
from decimal import Decimal
from pathlib import Path

import pytest

FIXTURE_ENTRIES = json.loads((Path(__file__).parent / "data" / "external.json").read_text())[
    "fixtures"
]


def parametrize_fixtures(directory, without=None):
    """Parametrize a test's `fixture` with each entry in `directory`, except `without`."""
    entries = [entry for entry in FIXTURE_ENTRIES if entry["path"].startswith(f"{directory}/")]
    entries = [entry for entry in entries if entry["path"] != f"{directory}/{without}"]
    names = [entry["path"].removeprefix(f"{directory}/") for entry in entries]
    return pytest.mark.parametrize("fixture", entries, ids=names)


def get_fixture_path(fixture):
    """Return the path of `fixture`. Fail if it is missing although it can be fetched."""
    if "EXTERNAL_FIXTURES" not in os.environ:
        pytest.skip("EXTERNAL_FIXTURES is not set; see integration_tests/fetch_fixtures.py")
    path = Path(os.environ["EXTERNAL_FIXTURES"], fixture["path"]).absolute()
    if not path.exists():
        if fixture["origin"] is None:
            pytest.skip("no public repository has this fixture")
        pytest.fail(f"{path} is missing; run integration_tests/fetch_fixtures.py")
    return path


def compute_row_digest(rows):
    """Return a digest of `rows` that does not depend on their order."""
    lines = sorted(json.dumps(row, default=_format_value) for row in rows)
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:16]


def _format_value(value):
    if isinstance(value, datetime.datetime) and value.tzinfo:
        value = value.astimezone(datetime.timezone.utc)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    return format(value, "f") if isinstance(value, Decimal) else value.hex()
