"""`Encoder`: the encodings of several columns, which are fitted, saved and applied together."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any, TypeVar

import torch

from .._columns.base import Ragged
from .._columns.fields import get_top_level_names
from .._dataset.dataset import Dataset
from .._dataset.filters.parsing import Filters
from .._dataset.filters.splits import Split, parse_split
from .._sources.opening import SourceLike, open_source
from .fitted import ColumnEncoding, FittedEncoding, Fitter, name_column_in_errors
from .fitting import ColumnNames, fit_columns
from .hashed import Hashed, HashEncoding
from .rows import RawRows
from .saved_files import FileFormat
from .serialization import Settings, deserialize_encodings, get_format_version, serialize_encodings
from .serving import encode_array
from .vocabulary import VocabularyEncoding

Key = TypeVar("Key", bound=str | ColumnNames)  # A `Mapping` is invariant in its keys.

_FILE_FORMAT = FileFormat(
    "Encoder",
    versions=(1, 2),
    prefix=re.compile(
        rb'\s*\{\s*"format":\s*\d+,\s*"columns":\s*\{\s*(\}|".*?":\s*\{\s*"encoding":)'
    ),
)


class Encoder:
    """Encodes columns as ids, standard scores or bins, in `ParquetLoader(encode=...)` and serving.

    Args:
        encodings: Maps a stored column, or a field such as `"user.country"`, to a `Vocabulary`,
            `Hashed`, `Standardized` or `Bucketized`. The column may hold scalars or lists. The
            columns in a tuple share one encoding, which is fitted on all their values.

    Examples:
        >>> import pyarrow as pa
        >>> from io_petastorm_adaptor import Standardized, Vocabulary
        >>> table = pa.table({"city": ["Oslo", "Lima", "Oslo"], "age": [20, 40, None]})
        >>> encoder = Encoder({"city": Vocabulary(), "age": Standardized()}).fit(table)
        >>> encoder({"city": ["Lima", "Rome"], "age": [50, None]})
        {'city': tensor([2, 0]), 'age': tensor([2., 0.])}
        >>> encoder.sizes
        {'city': 3}
    """

    def __init__(self, encodings: Mapping[Key, Settings]) -> None:
        self._settings = _parse_settings(encodings)
        self._encodings: dict[str, ColumnEncoding] = {}
        for names, settings in self._settings.items():
            if isinstance(settings, Hashed):
                encoding = ColumnEncoding(HashEncoding(settings), is_fitted=False)
                self._encodings |= dict.fromkeys(names, encoding)

    def __repr__(self) -> str:
        items = self._settings.items()
        settings = {names if len(names) > 1 else names[0]: value for names, value in items}
        return f"Encoder({settings})"

    @property
    def sizes(self) -> dict[str, int]:
        """The number of ids, as `nn.Embedding` takes it, of each column but `Standardized` ones."""
        encodings = get_encodings(self)
        return {name: encoding.size for name, encoding in encodings.items() if encoding.size}

    def fit(
        self,
        source: SourceLike,
        *,
        filters: Filters | None = None,
        split: Split | None = None,
        filesystem: Any = None,
    ) -> "Encoder":
        """Fit all encodings from scratch on `source`, and return the encoder.

        The arguments are those of `ParquetLoader`. Every rank reads all rows, and gets the same
        result. A loader that was built earlier keeps the encodings that it was built with.
        """
        fitters = {names: settings._create_fitter() for names, settings in self._settings.items()}
        self._encodings = _fit_on_source(fitters, source, filters, split, filesystem)
        return self

    def update_vocabularies(
        self,
        source: SourceLike,
        *,
        filters: Filters | None = None,
        split: Split | None = None,
        filesystem: Any = None,
    ) -> "Encoder":
        """Append the new categories in `source` to each `Vocabulary`, and return the encoder.

        Existing ids, means and bins never change. `min_count` applies to the counts in `source`,
        and a vocabulary stops growing at `max_size`. The arguments are those of `fit`.
        """
        encodings = get_encodings(self)
        fitters = {
            names: fitted.create_updater()
            for names in self._settings
            if isinstance(fitted := encodings[names[0]].fitted, VocabularyEncoding)
        }
        if not fitters:
            raise ValueError(f"update_vocabularies needs a Vocabulary, but {self!r} has none")
        for name, updated in _fit_on_source(fitters, source, filters, split, filesystem).items():
            # The earlier `list_shape` stays, since it determines the type of the model's input.
            self._encodings[name] = ColumnEncoding(updated.fitted, encodings[name].list_shape)
        return self

    def __call__(self, rows: Any) -> dict[str, torch.Tensor | Ragged]:
        """Encode `rows`: an Arrow table, a data frame, a dict of lists or a list of dicts.

        The result has an entry for each of the encoder's columns, all of which `rows` must have.
        """
        raw_rows, batch = RawRows(rows), {}
        for name, encoding in get_encodings(self).items():
            array = raw_rows.find_field(name)
            with name_column_in_errors(name):
                batch[name] = encode_array(array, encoding)
        return batch

    def save(self, path: str | os.PathLike[str], *, filesystem: Any = None) -> None:
        """Write the encoder as JSON to `path`, which may be a URL. All ranks may do so at once.

        Raises:
            FileExistsError: If `path` exists, and is neither a saved encoder nor an empty file.
        """
        columns = serialize_encodings(get_encodings(self))
        document = {"format": get_format_version(columns), "columns": columns}
        _FILE_FORMAT.write(document, path, filesystem)

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, filesystem: Any = None) -> "Encoder":
        """Read the encoder that `save` wrote to `path`. No code in the file is ever run."""
        return _FILE_FORMAT.read(cls._from_document, path, filesystem)

    @classmethod
    def _from_document(cls, document: Mapping[str, Any]) -> "Encoder":
        encodings = deserialize_encodings(document["columns"])
        groups: dict[FittedEncoding, list[str]] = defaultdict(list)
        for name, encoding in encodings.items():
            groups[encoding.fitted].append(name)
        settings: Any = {tuple(names): fitted.settings for fitted, names in groups.items()}
        encoder = cls(settings)
        encoder._encodings = encodings
        return encoder


def get_encodings(encoder: Encoder | None) -> dict[str, ColumnEncoding]:
    """Validate the loader's argument `encode`, and return the encoding of each column."""
    if encoder is None:
        return {}
    if not isinstance(encoder, Encoder):
        raise TypeError(f"encode must be an Encoder({{'name': Vocabulary()}}), not {encoder!r}")
    all_names = [name for names in encoder._settings for name in names]
    if unfitted_names := [name for name in all_names if name not in encoder._encodings]:
        raise ValueError(
            f"the encoder has not been fitted, which the columns {unfitted_names} require; call "
            "encoder.fit(source), or use Encoder.load(path)"
        )
    return {name: encoder._encodings[name] for name in all_names}


def copy_encodings(encoder: Encoder | None) -> dict[str, ColumnEncoding]:
    """Like `get_encodings`, with new caches of dictionaries that share one memory limit."""
    encodings = get_encodings(encoder)
    cache_count = sum(
        isinstance(encoding.fitted, HashEncoding | VocabularyEncoding)  # The others take no text.
        for encoding in encodings.values()
    )
    return {name: encoding.copy(max(1, cache_count)) for name, encoding in encodings.items()}


def _parse_settings(encodings: Any) -> dict[ColumnNames, Settings]:
    """Validate the constructor's `encodings`, and return them with a tuple as every key."""
    if not isinstance(encodings, Mapping):
        raise TypeError(f"Encoder takes a dict like {{'name': Vocabulary()}}, not {encodings!r}")
    groups = [key if isinstance(key, tuple) else (key,) for key in encodings]
    for names, (key, settings) in zip(groups, encodings.items(), strict=True):
        if not names or not all(isinstance(name, str) for name in names):
            raise TypeError(f"an Encoder's key must be a name or a tuple of names, not {key!r}")
        if not isinstance(settings, Settings):
            raise TypeError(
                f"the encoding of {key!r} is {settings!r}; use Vocabulary(), Hashed(size), "
                "Standardized() or Bucketized(bin_count)"
            )
    counts = Counter(name for names in groups for name in names)
    if repeated_names := [name for name, count in counts.items() if count > 1]:
        raise ValueError(f"encodings names {repeated_names} more than once; keep one of each")
    return dict(zip(groups, encodings.values(), strict=True))


def _fit_on_source(
    fitters: Mapping[ColumnNames, Fitter],
    source: SourceLike,
    filters: Filters | None,
    split: Split | None,
    filesystem: Any,
) -> dict[str, ColumnEncoding]:
    split_name, hash_split = parse_split(split)
    snapshot = open_source(source, filesystem, split_name).get_snapshot()
    column_names = get_top_level_names([name for names in fitters for name in names])
    dataset = Dataset(snapshot, column_names, filters, hash_split)
    if not len(dataset):
        raise ValueError("there are no rows to fit the encoder on; check source and filters")
    return fit_columns(dataset, fitters)
