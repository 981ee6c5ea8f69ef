"""Which tokens a rank holds, and the attention calls between two ranks' tokens."""

from typing import NamedTuple


class Band(NamedTuple):
    """Query i sees keys i - left to i + right. None is unbounded."""

    left: int | None = None
    right: int | None = None


class Block(NamedTuple):
    queries: slice
    keys: slice
    band: Band  # Aligned top left.


def chunks_of(rank: int, ranks: int, balanced: bool) -> list[int]:
    """Under a causal mask, an early chunk and a late one make the same work for every rank."""
    return [rank, 2 * ranks - 1 - rank] if balanced else [rank]


def _between(queries: slice, keys: slice, lead: int, band: Band) -> Block | None:
    """For queries that start `lead` positions after the keys. None if they see none of them."""
    left = None if band.left is None else band.left - lead
    right = None if band.right is None else band.right + lead
    # A kernel's reaches are not negative, so the block starts where the band enters it.
    skipped_keys = 0 if left is None else max(-left, 0)
    skipped_queries = 0 if right is None else max(-right, 0)
    queries = slice(queries.start + skipped_queries, queries.stop)
    keys = slice(keys.start + skipped_keys, keys.stop)
    if queries.start >= queries.stop or keys.start >= keys.stop:
        return None
    shift = skipped_keys - skipped_queries
    left = None if left is None or left + shift >= queries.stop - queries.start else left + shift
    right = None if right is None or right - shift >= keys.stop - keys.start else right - shift
    return Block(queries, keys, Band(left, right))


def blocks(query_chunks: list[int], key_chunks: list[int], length: int, band: Band) -> list[Block]:
    """They cover each pair that the band allows once. Each rank has `length` tokens."""
    whole, size = slice(None), length // len(query_chunks)
    if band == Band() or (band == Band(right=0) and query_chunks == key_chunks):
        return [Block(whole, whole, band)]
    if band == Band(right=0) and len(query_chunks) == 2:
        if key_chunks[0] < query_chunks[0]:
            return [Block(whole, slice(0, size), Band())]
        return [Block(slice(size, length), whole, Band())]
    found = (
        _between(
            slice(i * size, (i + 1) * size), slice(j * size, (j + 1) * size), (q - k) * size, band
        )
        for i, q in enumerate(query_chunks)
        for j, k in enumerate(key_chunks)
    )
    return [block for block in found if block is not None]
