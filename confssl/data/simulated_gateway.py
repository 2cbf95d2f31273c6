"""A simulated edge storage gateway, with the columns of the paper's ES data set.

Requests pass a CPU, a memory bus and, on a cache miss, a disk. Throughput is the offered load until
the slowest of these saturates. A bottleneck is a minimum, so unlike CHI this is not a product of curves.
"""

import numpy as np
import pandas as pd

_LEVELS: dict[str, list[float]] = {
    "nc": [1, 2, 4, 6, 8, 12, 16],  # cores
    "cs": [1.2, 1.6, 2.0, 2.4, 3.0],  # GHz
    "mc": [4, 8, 16, 32, 64],  # GB
    "bw": [3, 6, 12, 25],  # GB/s
    "di": [500, 1500, 5000, 15000],  # disk operations/s
    "ar": [500, 1000, 2000, 4000, 8000, 16000],  # requests/s
    "rs": [16, 64, 256, 1024],  # KB
    "ms": [1, 2, 4, 8],  # KB per object
}
_OBJECT_COUNT = 1e6


def simulate_gateway(rows: int = 991, seed: int = 0) -> pd.DataFrame:
    """Simulate distinct random configurations, with their throughput `p` in requests per second."""
    rng = np.random.default_rng(seed)
    shape = [len(levels) for levels in _LEVELS.values()]
    level_indices = np.unravel_index(rng.choice(np.prod(shape), rows, replace=False), shape)
    table = pd.DataFrame(
        {name: np.take(_LEVELS[name], indices) for name, indices in zip(_LEVELS, level_indices, strict=True)}
    )
    nc, cs, mc, bw, di, ar, rs, ms = (table[name].to_numpy(float) for name in _LEVELS)

    # Gunther's universal scalability law: contention and coherency reduce the gain from added cores.
    cores = nc / (1 + 0.05 * (nc - 1) + 0.002 * nc * (nc - 1))
    cpu_limit = cores * cs * 1e9 / (6e5 + 4e3 * rs + 5e4 * ms)
    bus_limit = bw * 1e6 / (6 * (rs + ms))
    # Metadata is pinned first. What does not fit is paged, and what is left caches popular objects.
    metadata_gb = _OBJECT_COUNT * ms / 1e6
    paged = np.clip(1 - 0.8 * mc / metadata_gb, 0, 1)
    cached = np.clip((0.8 * mc - metadata_gb) / (_OBJECT_COUNT * rs / 1e6), 0, 1)
    operations = (1 - 0.95 * cached**0.3) * np.ceil(rs / 256) + 4 * paged
    limits = np.stack([ar, cpu_limit, bus_limit, di / operations])
    # A soft minimum models queueing where two limits are close.
    throughput = (limits**-4).sum(axis=0) ** -0.25
    return table.assign(p=(throughput * rng.lognormal(0, 0.05, rows)).round(1))
