"""The dropout mask, in NumPy."""

import math

import numpy as np
import torch

STEPS = 1 << 16
LOW_32 = (1 << 32) - 1
LOW_64 = (1 << 64) - 1


def threshold_of(rate):
    return math.floor(float(np.float32(rate)) * STEPS + 0.5)


def keep_scale(rate):
    kept = STEPS - threshold_of(rate)
    return STEPS / kept if kept else 0.0


def split_mix(x):
    x = (x + 0x9E3779B97F4A7C15) & LOW_64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & LOW_64
    x = (x ^ x >> 27) * 0x94D049BB133111EB & LOW_64
    return x ^ x >> 31


def random_bits(seed, sequence, head, queries, keys):
    """16 bits for each (query, key): a quarter of a six-round Philox 2x32 block."""
    stream = split_mix((split_mix(seed & LOW_64) + (sequence << 32 | head)) & LOW_64)
    query, key = np.indices((queries, keys), dtype=np.uint64)
    second_query, second_key = query // 8 % 2, key // 8 % 2
    near, far = (query - 8 * second_query) ^ (stream >> 32), key - 8 * second_key
    for step in range(6):
        product = near * 0xD256D193
        round_key = (stream + step * 0x9E3779B9) & LOW_32
        near, far = (product >> 32) ^ far ^ round_key, product & LOW_32
    return (np.where(second_query, far, near) >> 16 * second_key) % STEPS


def kept(seed, rate, sequences, heads, queries, keys):
    """Bool [len(sequences), heads, queries, keys]."""
    mask = np.empty((len(sequences), heads, queries, keys), dtype=bool)
    for index, head in np.ndindex(mask.shape[:2]):
        bits = random_bits(seed, sequences[index], head, queries, keys)
        mask[index, head] = bits >= threshold_of(rate)
    return torch.from_numpy(mask)
