"""Raw text for the language benchmarks: the source of Python's standard library."""

import sysconfig
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from tokenizers import ByteLevelBPETokenizer, Tokenizer

from harness import DATA


def prepare_text_and_tokenizer(lines_each, documents=None, vocabulary=30_000):
    """Return a Parquet file of documents, and a byte-level BPE fitted to it. Both are cached."""
    directory = DATA / "text" / f"{lines_each}-{documents}-{vocabulary}"
    path, saved = directory / "text.parquet", directory / "tokenizer.json"
    if not saved.exists():
        files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        lines = [line for file in files for line in file.read_text("utf-8").splitlines(True)]
        starts = range(0, len(lines), lines_each)[:documents]
        texts = ["".join(lines[start : start + lines_each]) for start in starts]
        directory.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table({"text": texts}), path, row_group_size=500)
        tokeniser = ByteLevelBPETokenizer()
        tokeniser.train_from_iterator(texts, vocabulary, show_progress=False)
        tokeniser.save(str(saved))
    return path, Tokenizer.from_file(str(saved))
