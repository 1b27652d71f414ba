"""Generated columns and filters: pruning changes nothing, and conditions agree with DuckDB."""

import datetime
import math
import operator
import random
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from parquet_files import collect_ids

from io_petastorm_adaptor import ParquetLoader

pytestmark = pytest.mark.slow

ROW_COUNT = 24
ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
COMPARISONS = {"=": operator.eq, "!=": operator.ne, **ORDERINGS}
NAMES = ["x", "a b", "a.b", "nan", "invert(x) != ", "é)", 'say "x"', "Name(id)"]
DAYS = [datetime.datetime(*day) for day in [(1969, 12, 31), (1970, 1, 1), (2024, 3, 31)]]
TIMES = [*DAYS, *(day + datetime.timedelta(hours=12, milliseconds=1) for day in DAYS)]
ZONED = [time.replace(tzinfo=datetime.timezone.utc) for time in TIMES]
FLOATS = [-math.inf, -1.5, -0.0, 0.0, 0.1, 0.2, 1.0, 2.0, math.inf, math.nan]
NUMBERS = [-129, -1, 0, 1, 2, 300, 2**64, -0.5, 0.1, 1.0, 1.5, 1e8, Decimal("2.5")]
TEXTS = ["", "a", "a'", "ab", "b", "Z", "é", "\U0001f600", "z" * 5_000]
DECIMALS = [Decimal(text) for text in ["-1.50", "0.00", "0.10", "1.00", "2.50"]]


def make_integer_case(data_type):
    limits = np.iinfo(data_type.to_pandas_dtype())
    stored = [n for n in (-1, 0, 1, 2, 100_000_001) if limits.min <= n <= limits.max]
    return data_type, [limits.min, *stored, limits.max], [*NUMBERS, limits.min, limits.max]


# Each type, the values that its columns hold, and those that filters compare them with.
COLUMNS = [
    *(
        make_integer_case(pa.type_for_alias(f"{u}int{bits}"))
        for u in ("", "u")
        for bits in (8, 16, 32, 64)
    ),
    *(
        (data_type, FLOATS, [*FLOATS, 0, 1])
        for data_type in (pa.float16(), pa.float32(), pa.float64())
    ),
    (pa.bool_(), [False, True], [False, True]),
    *((pa.decimal128(digits, 2), DECIMALS, [*NUMBERS, Decimal("0.105")]) for digits in (5, 15, 30)),
    *((data_type, TEXTS, TEXTS) for data_type in (pa.string(), pa.large_string())),
    (pa.dictionary(pa.int32(), pa.string()), TEXTS, TEXTS),
    (pa.binary(), [b"", b"\0", b"a", b"\xff"], [b"", b"\0", b"a", b"b", b"\xff"]),
    (pa.binary(2), [b"\0\0", b"ab", b"\xff\0"], [b"a", b"ab", b"\xff\0"]),
    (pa.date32(), [day.date() for day in DAYS], [*(day.date() for day in DAYS), *TIMES]),
    *((pa.timestamp(unit), TIMES, [*TIMES, DAYS[1].date()]) for unit in ("ms", "us", "ns")),
    (pa.timestamp("s"), DAYS, TIMES),
    (pa.timestamp("us", "Europe/Paris"), ZONED, ZONED),
    *(
        (data_type, [time.time() for time in TIMES], [time.time() for time in TIMES])
        for data_type in (pa.time32("ms"), pa.time64("us"))
    ),
]
DURATIONS = [datetime.timedelta(seconds=seconds) for seconds in (-1, 0, 1, 90_000)]
each_column = pytest.mark.parametrize("column", COLUMNS, ids=lambda column: str(column[0]))


def make_table(rng, name, data_type, stored):
    """Make runs of few values, so that row groups have narrow bounds, one value or only nulls."""
    values = []
    while len(values) < ROW_COUNT:
        run_values = rng.sample([*stored, None], rng.choice([1, 2]))
        values += rng.choices(run_values, k=rng.choice([3, 3, 4]))
    values = values[:ROW_COUNT]
    if data_type == pa.float16():
        nulls = np.array([value is None for value in values])
        array = pa.array(np.array(values, np.float64).astype(np.float16), mask=nulls)
    else:
        array = pa.array(values, data_type)
    return pa.table({"id": range(ROW_COUNT), name: array})


def write_table(table, path, **options):
    try:
        pq.write_table(table, path, row_group_size=3, **options)
    except pa.ArrowNotImplementedError:
        pytest.skip(f"this pyarrow cannot write {table.schema.types[1]}")
    return path


def make_condition(rng, name, literals):
    comparison = rng.choice([*COMPARISONS, "in", "not in"])
    listed = rng.choices(literals, k=rng.randrange(4))
    return name, comparison, listed if comparison.endswith("in") else rng.choice(literals)


def make_conditions(rng, name, literals):
    def draw_range():
        return range(rng.choice([1, 1, 2]))

    return [[make_condition(rng, name, literals) for _ in draw_range()] for _ in draw_range()]


def make_expression(rng, name, values, depth=2):
    field, form = pc.field(name), rng.randrange(8 if depth else 4)
    if form < 2:
        return rng.choice(list(COMPARISONS.values()))(field, rng.choice(values))
    if form < 4:
        listed = values.take([rng.randrange(len(values)) for _ in range(2)])
        return rng.choice([field.isin(listed), field.isin(listed), field.is_null()])
    left, right = (make_expression(rng, name, values, depth - 1) for _ in range(2))
    return [~left, left & right, left | right, left.is_null() | (left == right)][form - 4]


def collect_selected_ids(path, filters):
    return collect_ids(ParquetLoader(path, ROW_COUNT, columns=["id"], filters=filters))


@pytest.mark.parametrize(
    "column",
    [*COLUMNS, (pa.duration("s"), DURATIONS, DURATIONS)],
    ids=lambda column: str(column[0]),
)
def test_pruning_never_changes_a_result(tmp_path, column):
    data_type, stored, literals = column
    rng = random.Random(str(data_type))
    for name in rng.sample(NAMES, 2):
        table = make_table(rng, name, data_type, stored)
        pruned = write_table(table, tmp_path / "pruned")
        unpruned = write_table(table, tmp_path / "unpruned", write_statistics=False)
        for _ in range(5):
            filters = make_conditions(rng, name, literals)
            assert collect_selected_ids(pruned, filters) == collect_selected_ids(
                unpruned, filters
            ), (filters, table[name])
        if data_type == pa.float16():
            continue  # Arrow's expressions have no comparison for it.
        table = pq.read_table(pruned)
        values = table[name].combine_chunks()
        if pa.types.is_dictionary(data_type):
            values = values.dictionary_decode()
            table = table.set_column(1, name, values)
        for _ in range(8):
            filters = make_expression(rng, name, values)
            expected = table.filter(filters)["id"].to_pylist()
            assert collect_selected_ids(pruned, filters) == expected, (filters, table[name])


def to_sql_literal(value):
    """Format as a user would: DuckDB parses 0.1 as a decimal, and casts it to the column."""
    if isinstance(value, float) and not math.isfinite(value):
        return f"'{value}'::FLOAT"
    if isinstance(value, bytes):
        return f"unhex('{value.hex()}')"
    if isinstance(value, str):
        return "'" + value.replace("'", "''") + "'"
    if isinstance(value, datetime.datetime):
        return f"{'TIMESTAMPTZ' if value.tzinfo else 'TIMESTAMP'} '{value}'"
    if isinstance(value, datetime.date | datetime.time):
        return f"{type(value).__name__} '{value}'"
    return str(value)


def to_sql_condition(name, comparison, value, data_type):
    """Format a condition with our two differences: null passes `not in`, and NaN has no order."""
    column = '"' + name.replace('"', '""') + '"'
    column += "::TIME" if pa.types.is_time(data_type) else ""  # pyarrow 14 writes them with a zone.
    if comparison.endswith("in"):
        found = " OR ".join([f"{column} = {to_sql_literal(item)}" for item in value] or ["false"])
        return f"({found})" if comparison == "in" else f"({column} IS NULL OR NOT ({found}))"
    sql = f"{column} {comparison} {to_sql_literal(value)}"
    if comparison in ORDERINGS and pa.types.is_floating(data_type):
        return f"({sql} AND NOT isnan({column}) AND {value == value})"
    return sql


@pytest.fixture(scope="module")
def duckdb():
    with pytest.importorskip("duckdb").connect(config={"threads": 1}) as connection:
        yield connection


@each_column
def test_conditions_keep_the_rows_that_duckdb_keeps(tmp_path, duckdb, column):
    data_type, stored, literals = column
    rng = random.Random(f"DuckDB {data_type}")
    name = rng.choice(NAMES)
    table = make_table(rng, name, data_type, stored)
    path = write_table(table, tmp_path / "ours")
    reference = write_table(table, tmp_path / "reference", write_statistics=False)
    for _ in range(20):
        filters = make_conditions(rng, name, literals)
        where = " OR ".join(
            " AND ".join(to_sql_condition(*c, data_type) for c in all_of) for all_of in filters
        )
        query = f"SELECT id FROM read_parquet('{reference}') WHERE {where} ORDER BY id"
        expected = [row for (row,) in duckdb.execute(query).fetchall()]
        assert collect_selected_ids(path, filters) == expected, (filters, table[name])
