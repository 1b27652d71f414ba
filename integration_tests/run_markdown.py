"""Run the Python blocks of a Markdown page, in order, in an empty directory: run_markdown.py PAGE.

A block is left out when the line above it is `<!-- not run: the reason -->`.
"""

import os
import re
import runpy
import sys
import tempfile
from pathlib import Path

BLOCK = re.compile(r"^(<!-- not run: .+? -->\n)?```python\n((?s:.*?))^```$", re.MULTILINE)


def extract_script(page):
    """Return the page's code with its line numbers preserved, for tracebacks."""
    text, script = page.read_text("utf-8"), ""
    for block in BLOCK.finditer(text):
        if not block[1]:
            script += "\n" * (text.count("\n", 0, block.start(2)) - script.count("\n")) + block[2]
    return script


def run(page, run_count=1):
    script = extract_script(page)
    if not script:
        sys.exit(f"{page} has no Python block to run")
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        path = Path(directory, f"{page.name}.py")
        path.write_text(script, "utf-8")
        for _ in range(run_count):
            runpy.run_path(str(path), run_name="__main__")


if __name__ == "__main__":
    run(Path(sys.argv[1]).resolve())
