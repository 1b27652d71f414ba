"""The jobs of bench_gpu.py, and how they are timed."""
