"""The script that fetches other projects' files, against a local repository."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).with_name("fetch_fixtures.py")


@pytest.mark.skipif(not (shutil.which("git") and shutil.which("zstd")), reason="needs git and zstd")
def test_listed_files_of_pinned_commit_are_installed(tmp_path):
    upstream = tmp_path / "host" / "owner" / "project"

    def run(*command):
        return subprocess.check_output(command, cwd=upstream, text=True)

    def commit(text):
        for name in ["data/a", "data/unlisted", "table/k=1/b", "packed/delta/c", "packed/other"]:
            (upstream / name).parent.mkdir(parents=True, exist_ok=True)
            (upstream / name).write_text(text)
        run("tar", "--zstd", "-cf", "data/packed.tar.zst", "packed")
        run("git", "init", "--quiet")
        run("git", "config", "uploadpack.allowFilter", "true")
        run("git", "add", ".")
        run("git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", text)
        return run("git", "rev-parse", "--short", "HEAD").strip()

    listed = {
        "commits": {"owner/project": commit("pinned")},
        "fixtures": [
            {"path": "files/a", "origin": "owner/project:data/a"},
            {"path": "tables/plain", "origin": "owner/project:table"},
            {"path": "tables/packed", "origin": "owner/project:data/packed.tar.zst"},
            {"path": "tables/unpublished", "origin": None},
        ],
    }
    commit("later")
    (tmp_path / "list").write_text(json.dumps(listed))
    directory, url = tmp_path / "fixtures", (tmp_path / "host").as_uri()
    for _ in range(2):
        run(sys.executable, SCRIPT, directory, "--base-url", url, "--list", tmp_path / "list")
    found = {
        str(p.relative_to(directory)): p.read_text() for p in directory.rglob("*") if p.is_file()
    }
    assert found == dict.fromkeys(["files/a", "tables/plain/k=1/b", "tables/packed/c"], "pinned")
