"""Fetch the files of other projects that io-petastorm-adaptor's tests read.

    python integration_tests/fetch_fixtures.py DIR
    EXTERNAL_FIXTURES=DIR nox

It needs git, and tar with zstd.
"""

import argparse
import json
import shutil
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path

LIST = Path(__file__).parents[1] / "packages/io-petastorm-adaptor/tests/data/external.json"


def fetch(listed: dict, directory: Path, base_url: str) -> None:
    targets_by_repository = defaultdict(dict)
    for fixture in listed["fixtures"]:
        if fixture["origin"] is not None:
            repository, path = fixture["origin"].split(":")
            targets_by_repository[repository][path] = directory / fixture["path"]
    for repository, targets in targets_by_repository.items():
        commit = listed["commits"][repository]
        print(f"{repository} at {commit}: {len(targets)} fixture(s)", flush=True)
        with tempfile.TemporaryDirectory() as clone:
            # A shallow fetch cannot name an abbreviated commit. This downloads no unneeded file.
            url = f"{base_url.rstrip('/')}/{repository}"
            run("git", "clone", "--quiet", "--filter=blob:none", "--no-checkout", url, clone)
            run("git", "-C", clone, "checkout", "--quiet", commit, "--", *targets)
            for path, target in targets.items():
                install_fixture(Path(clone, path), target)


def install_fixture(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.name.endswith(".tar.zst"):  # Delta's archives hold NAME/delta, beside NAME/expected.
        with tempfile.TemporaryDirectory() as unpacked:
            run("tar", "--zstd", "-xf", source, "-C", unpacked)
            install_fixture(Path(unpacked, source.name.removesuffix(".tar.zst"), "delta"), target)
    elif source.is_dir():
        shutil.copytree(source, target, dirs_exist_ok=True)
    else:
        shutil.copyfile(source, target)


def run(*command: str | Path) -> None:
    subprocess.run(command, check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("directory", metavar="DIR", type=Path)
    parser.add_argument("--base-url", default="https://github.com", help="holds OWNER/REPOSITORY")
    parser.add_argument("--list", type=Path, default=LIST, help="the fixtures and their commits")
    arguments = parser.parse_args()
    fetch(json.loads(arguments.list.read_text()), arguments.directory, arguments.base_url)
