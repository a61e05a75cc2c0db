"""An op in a module of its own, so that a fresh worker can find it by importing that."""

import numpy as np

import opreg


@opreg.custom_op("cluster::standardize_(Tensor(a!) rows) -> ()")
def standardize_(rows):
    rows -= rows.mean(axis=1, keepdims=True)
    rows /= np.sqrt((rows * rows).mean(axis=1, keepdims=True))
