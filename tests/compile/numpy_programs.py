"""Programs in plain NumPy that fill arrays from its factories. Each takes a 5 by 4 float matrix."""

import numpy as np


def _helper(x):
    y = np.zeros(3)
    y[1:] = np.asarray(x)
    y += np.array([x[0], 1, 2])
    return y


def in_a_helper(a):
    return _helper(a[0, :2])


def gram_schmidt(a):
    a = a.copy()
    q = np.zeros(a.shape)
    r = np.zeros((a.shape[1], a.shape[1]), dtype=a.dtype)
    for k in range(a.shape[1]):
        r[k, k] = np.sqrt(np.dot(a[:, k], a[:, k]))
        q[:, k] = a[:, k] / r[k, k].copy()
        for j in range(k + 1, a.shape[1]):
            r[k, j] = (q[:, k].copy() * a[:, j].copy()).sum()
    return q, r


def covariance(a):
    centred = a - np.mean(a, axis=0)
    m = a.shape[1]
    cov = np.empty((m, m), dtype=a.dtype)
    for i in range(m):
        cov[i:m, i] = cov[i, i:m] = centred[:, i] @ centred[:, i:m] / (a.shape[0] - 1.0)
    return cov


def correlation(a):
    corr = np.eye(a.shape[1], dtype=a.dtype)
    for i in range(a.shape[1] - 1):
        corr[i + 1 :, i] = corr[i, i + 1 :] = a[:, i] @ a[:, i + 1 :]
    return corr


def tridiagonal_sweep(a):
    c = np.ndarray((a.shape[0], a.shape[1]), dtype=a.dtype)
    c[:, 0] = a[:, 0] / 3
    for k in range(1, a.shape[1]):
        c[:, k] = a[:, k] / (3 + c[:, k - 1] ** 2)
    return c


def padded_convolution(a):
    padded = np.zeros((a.shape[0] + 2, a.shape[1] + 2), np.float64)
    padded[1:-1, 1:-1] = a
    weights = np.arange(9.0).reshape(3, 3)
    out = np.empty([a.shape[0], a.shape[1]])
    for i, j in np.ndindex(2, 2):
        out[i::2, j::2] = np.sum(padded[i : i + 3, j : j + 3] * weights)
    return out


def accumulated_rows(a):
    total = np.zeros(a.shape[1])
    for row in a:
        total += row
    return total / np.linalg.norm(total)


def element_by_element(a):
    table = np.ones((3, 4))
    for i in range(3):
        for j in range(4):
            table[i][j] *= a[i, j]
            table[i, j] += 1
    return table.T


def rows_of_a_loop(a):
    out = np.full((5, 4), 2.0)
    for row, new in zip(out, a, strict=True):
        row -= new
    return out


def views_made_before(a):
    y = np.arange(24.0).reshape(4, 6)
    views = y.T, y[::-2, 1::2], y.ravel()[3:14], y.diagonal(), y[None, 2], y.reshape(2, 12)[:, ::5]
    y[1, 2:] = a[0]
    views[1][...] = a[:2, :3]
    return [view * 1 for view in views]


def fortran_order(a):
    y = np.ones((5, 4), order="F")
    y[0] = 7
    y[1:] = a[1:]
    y.T.reshape(-1)[3] = a[0, 0]
    y.reshape(-1)[4] = 100
    return y


def derived_arrays(a):
    y = np.concatenate([np.ones(2) * 3, np.linspace(0, 1, 2)]).astype(np.float32)
    y[2] = a[0, 0]
    z = np.array([[1.0, 2], [3, 4]]).copy()
    z[:, 0] = a[1, :2]
    return y, z


def out_arguments(a):
    u, v, w, d = np.empty((5, 4)), np.empty((5, 5)), np.empty(4), np.zeros((4, 4))
    np.multiply(a, 2, u)
    np.matmul(a, a.T, out=v)
    np.sum(a, axis=0, out=w)
    np.fill_diagonal(d, a[0])
    return u, v, w, d


def writing_functions(a):
    u, v, w, f = np.zeros(4), np.zeros(3), np.zeros(4), np.empty(2)
    np.copyto(u, a[0])
    np.add.at(v, [0, 2, 2, 1], a[1])
    w.put([1, 3], a[2, :2])
    f.fill(a[0, 0])
    return u, v, w, f


def traced_indices(a):
    order = np.argsort(a[0])
    one_hot = np.zeros((4, 4))
    one_hot[np.arange(4), order] = 1
    positive = np.zeros((5, 4))
    positive[a > 0] = a[a > 0]
    return one_hot * a[1], positive, np.linspace(1, 2, 4)[order], np.take(np.arange(4.0), order)


def filled_indices(a):
    places = np.empty(2, np.int64)
    places[0], places[1] = np.argmax(a[0]), np.argmin(a[0])
    mask = np.zeros(4, bool)
    mask[1:] = a[0, 1:] > 0
    return a[:, places], np.where(mask, a, 0), a[0][mask].sum()


def conversions(a):
    rows = np.array([a[0], a[1] * 2], dtype=np.float32)
    copy = np.array(a)
    copy[0] = 0
    return rows, copy, np.ascontiguousarray(a.T), np.asfortranarray(a), np.full(3, a.sum())


def grids(a):
    n, m = a.shape
    i, j = np.mgrid[0:n, 0:m]
    rows, columns = np.ogrid[:n, :m]
    return a * i + j + rows * columns + np.indices(a.shape)[0] + np.r_[0:m]


def complex_parts(a):
    z = np.zeros(4, complex)
    z.real = a[0]
    z.imag[1:] = a[1, 1:]
    return z


PROGRAMS = [value for name, value in list(globals().items()) if callable(value) and name[0] != "_"]
