"""Codes to search, and a plain NumPy search to check an index against."""

import numpy as np


def uniform(count, width=8, seed=0):
    words = np.random.default_rng(seed).bit_generator.random_raw(-(-count * width // 8))
    return words.view(np.uint8)[: count * width].reshape(count, width)


def clustered(count, width=8, seed=0, centres=1000):
    """Like learned codes: copies of a few centres, with one bit in 32 flipped and many ties."""
    rng = np.random.default_rng(seed)
    codes = uniform(count, width, rng.integers(2**32))
    for _ in range(4):
        codes &= uniform(count, width, rng.integers(2**32))
    codes ^= uniform(centres, width, 1234)[rng.integers(centres, size=count)]
    return codes


def history(count, width=8, seed=0):
    """The arguments of ``add``, with ids out of order."""
    rng = np.random.default_rng(seed)
    return {
        "codes": clustered(count, width, seed, centres=5),
        "ids": 3 * rng.permutation(count) + 1,
        "times": rng.integers(-50, 50, count),
        "groups": rng.integers(4, size=count),
    }


def rows_of(columns, rows):
    return {name: values[rows] for name, values in columns.items()}


def ranked(columns, queries, before=None, exclude_group=None, allow=None):
    """For each query, the distances and ids of all admitted rows, in the order of a search."""
    codes = columns["codes"]
    ids = columns.get("ids", np.arange(len(codes)))
    for number, query in enumerate(queries):
        admitted = np.ones(len(codes), bool) if allow is None else np.isin(ids, allow)
        if before is not None:
            admitted &= columns["times"] < before[number]
        if exclude_group is not None:
            admitted &= columns["groups"] != exclude_group[number]
        distances = np.bitwise_count(codes[admitted] ^ query).sum(1, dtype=np.uint16)
        order = distances.argsort(kind="stable")
        yield distances[order].tolist(), ids[admitted][order].tolist()


def assert_finds(index, columns, queries, k=7, radius=6, **filters):
    """Both kinds of search on ``index`` give what ``columns`` should."""
    distances, ids = index.search(queries, k, **filters)
    offsets, near_distances, near_ids = index.range_search(queries, radius, **filters)
    assert distances.shape == ids.shape == (len(queries), k)
    assert offsets[0] == 0
    assert offsets[-1] == len(near_ids) == len(near_distances)
    for number, (all_distances, all_ids) in enumerate(ranked(columns, queries, **filters)):
        assert distances[number].tolist() == (all_distances + [index.bits + 1] * k)[:k]
        assert ids[number].tolist() == (all_ids + [-1] * k)[:k]
        near, own = np.searchsorted(all_distances, radius, "right"), slice(*offsets[number:][:2])
        assert near_distances[own].tolist() == all_distances[:near]
        assert near_ids[own].tolist() == all_ids[:near]


def filters_for(columns, count, seed=0):
    rng = np.random.default_rng(seed)
    return {
        "before": rng.integers(-55, 55, count),
        "exclude_group": rng.integers(5, size=count),
        "allow": rng.integers(-2, 3 * len(columns["codes"]) + 3, 3 * len(columns["codes"])),
    }


def equal(count, width, seed=0):
    return uniform(1, width, seed).repeat(count, 0)


def far_to_near(count, width, seed=0):
    """Queries are zero, and each code is as near as any before it."""
    codes = uniform(count, width) * np.uint8(not seed)
    return codes[np.argsort(-np.bitwise_count(codes).sum(1, dtype=np.int16))]
