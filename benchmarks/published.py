"""The cases whose rows the manual shows. Run as a script, it lists them for the noxfile."""

from typing import NamedTuple


class Case(NamedTuple):
    suite: str
    name: str
    rows: str = ""  # A regular expression for the rows that are shown.


JOBS = [Case("jobs", x) for x in ("clicks", "clicks_from_a_bucket", "language_model", "images")]
SECTIONS = {
    "From Parquet to a trained model": JOBS,
    "Loading": [
        Case("parquet", "workloads"),
        Case("parquet", "batch_sizes", "8,192"),
        Case("parquet_bucket", "workloads"),
        Case("parquet_bucket", "long_passes"),
        Case("parquet", "tiny_files"),
        Case("parquet_large", "accuracy"),
        Case("tables", "delta"),
        Case("encoding", "text_to_ids"),
    ],
    "The disk cache": [Case("disk_cache", name) for name in ("local", "bucket", "text_to_ids")],
    "Threads": [Case("threads", "gil_tables"), Case("threads", "gil_images")],
    "Groups, sampling and serving": [
        Case("groups", "windows"),
        Case("groups", "groups"),
        Case("groups", "downsampling"),
        Case("serving", "request"),
        Case("serving", "hashed_request"),
    ],
    "Images": [
        Case("images", name)
        for name in ("random_crops", "large_photos", "cached_epochs", "map_cells")
    ]
    + [Case("mixing", x) for x in ("accuracy", "memory", "bucket_memory", "large_row_groups")],
    "Petastorm datasets": [Case("petastorm", "usual", "256$"), Case("petastorm", "ngram")],
    "Language models": [
        Case("packing", "packing"),
        Case("packing", "tokenising"),
        Case("chat", "chats"),
    ],
    "Training steps": [
        Case("compile", "tabular"),
        Case("compile", "overhead"),
        Case("compile", "cached_wait"),
        Case("runner", "training", "^Training step, batch 32$|^Cost"),
    ],
}

if __name__ == "__main__":
    for cases in SECTIONS.values():
        for case in cases:
            print(case.suite, case.name)
