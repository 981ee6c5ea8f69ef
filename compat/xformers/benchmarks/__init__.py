"""Helpers for benchmarks. xFormers' own benchmarks are replaced by `warploom bench`."""
