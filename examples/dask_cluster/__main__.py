"""Runs one captured graph over the blocks of a Dask array, on worker processes.

python -m examples.dask_cluster
"""

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster

import opreg
from examples.dask_cluster.kernels import standardize_

WEIGHT = opreg.tensor(np.random.default_rng(0).normal(size=(16, 4)))


def features(block):
    projected = block @ WEIGHT
    standardize_(projected)
    return np.tanh(projected)


def main():
    # The number of rows is symbolic, so one graph serves blocks of every size.
    graph = opreg.capture(features)(opreg.abstract(("rows", 16), "float64"))
    data = np.random.default_rng(1).normal(size=(10_000, 16))
    blocks = da.from_array(data, chunks=(3_000, 16))
    result = blocks.map_blocks(graph, chunks=(blocks.chunks[0], 4), meta=np.empty((0, 4)))

    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with LocalCluster(host="127.0.0.1", **options) as cluster, Client(cluster):
        computed = result.compute()

    error = np.abs(computed - features(data).numpy()).max()
    print(f"{blocks.npartitions} blocks on 2 workers gave {computed.shape}")
    print(f"largest difference from one eager call: {error:.1e}")


if __name__ == "__main__":
    main()
