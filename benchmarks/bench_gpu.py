"""From Parquet to a trained model on a GPU: python benchmarks/bench_gpu.py [--cpu] [CASE...].

It runs from a checkout, with nothing of ours installed and no network. `--cpu` shrinks every job to
check that the benchmark works. docs/gpu.md describes the method.
"""

import gc
import sys
from pathlib import Path

sys.path += map(str, sorted(Path(__file__).resolve().parents[1].glob("packages/*/src")))

from gpu.clicks import measure_clicks
from gpu.host import measure_saving, measure_threads
from gpu.images import measure_images
from gpu.language import measure_language
from gpu.timing import IS_SMALL
from harness import main

if __name__ == "__main__":
    if IS_SMALL:
        gc.freeze()  # The collection before each timing would traverse all imported modules.
    sys.argv = [argument for argument in sys.argv if argument != "--cpu"]
    main(measure_clicks, measure_images, measure_language, measure_threads, measure_saving)
