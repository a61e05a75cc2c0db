"""Numerical kernels as people write them. Each comes with a function of `n` for its arguments."""

import numpy as np

PROGRAMS = {}


def program(arguments):
    def add(fn):
        PROGRAMS[fn.__name__] = fn, arguments
        return fn

    return add


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def positive_definite(n):
    a = normal(n, n)
    return a @ a.T + n * np.eye(n)


def integers(high, *shape):
    return np.random.default_rng(shape).integers(0, high, shape)


@program(lambda n: (2, normal(n, n)))
def jacobi(steps, a):
    b = np.zeros(a.shape)
    for _ in range(steps):
        b[1:-1, 1:-1] = 0.25 * (a[1:-1, :-2] + a[1:-1, 2:] + a[2:, 1:-1] + a[:-2, 1:-1])
        a[1:-1, 1:-1] = b[1:-1, 1:-1]
    return b


@program(lambda n: (normal(n, n),))
def seidel(a):
    n = len(a)
    u = np.ones((n, n))
    for i in range(1, n - 1):
        u[i, 1:-1] += a[i - 1, :-2] + u[i - 1, 1:-1]
        for j in range(1, n - 1):
            u[i, j] += u[i, j - 1]
            u[i, j] /= 9.0
    return u


@program(lambda n: (normal(n, n + 1), normal(2)))
def fdtd(hz, source):
    ex, ey = np.zeros(hz.shape), np.zeros(hz.shape)
    for t in range(source.shape[0]):
        ey[0, :] = source[t]
        ey[1:, :] -= 0.5 * (hz[1:, :] - hz[:-1, :])
        ex[:, 1:] -= 0.5 * (hz[:, 1:] - hz[:, :-1])
        hz[:-1, :-1] -= 0.7 * (ex[:-1, 1:] - ex[:-1, :-1] + ey[1:, :-1] - ey[:-1, :-1])
    return ex, ey


@program(lambda n: (normal(n, n),))
def adi(u):
    n = u.shape[0]
    v, p, q = (np.empty(u.shape, dtype=u.dtype) for _ in range(3))
    a = -1.0 / (1.0 / n) ** 2
    v[0], v[n - 1], v[:, 0], v[:, -1] = 1.0, 1.0, 0, 0
    p[1:-1, 0], q[1:-1, 0] = 0.0, v[0, 1:-1]
    for j in range(1, n - 1):
        p[1:-1, j] = -a / (a * p[1:-1, j - 1] + 1 - 2 * a)
        q[1:-1, j] = (u[j, :-2] - a * q[1:-1, j - 1]) / (a * p[1:-1, j - 1] + 1 - 2 * a)
    for j in range(n - 2, 0, -1):
        v[j, 1:-1] = p[1:-1, j] * v[j + 1, 1:-1] + q[1:-1, j]
    return v


@program(lambda n: (normal(n, 3).astype("f4"), np.float32(0.25)))
def deriche(image, alpha):
    k = (1.0 - np.exp(-alpha)) ** 2
    y = np.empty_like(image)
    z = np.empty(image.shape, np.float32)
    y[:, 0], z[:, -1] = k * image[:, 0], 0.0
    for j in range(1, image.shape[1]):
        y[:, j] = k * image[:, j] + 2.0 ** (-alpha) * y[:, j - 1]
        z[:, -1 - j] = image[:, -j] - k * z[:, -j]
    return y + z


@program(lambda n: (normal(2, n, n, 2), normal(3, 3, 2, 2)))
def conv2d(x, w):
    k = w.shape[0]
    height, width = x.shape[1] - k + 1, x.shape[2] - k + 1
    out = np.empty((x.shape[0], height, width, w.shape[3]), dtype=np.float32)
    for i in range(height):
        for j in range(width):
            patch = x[:, i : i + k, j : j + k, :, np.newaxis]
            out[:, i, j, :] = np.sum(patch * w[np.newaxis], axis=(1, 2, 3))
    return out


def _pool(x):
    out = np.empty([x.shape[0], x.shape[1] // 2, x.shape[2] // 2, x.shape[3]], dtype=np.float32)
    for i in range(x.shape[1] // 2):
        for j in range(x.shape[2] // 2):
            out[:, i, j, :] = np.max(x[:, 2 * i : 2 * i + 2, 2 * j : 2 * j + 2, :], axis=(1, 2))
    return out


@program(lambda n: (normal(n, 6, 6, 1), normal(3, 3, 1, 2), normal(8, 3)))
def lenet(x, w, dense):
    x = _pool(np.maximum(conv2d(x, w) + 0.1, 0))
    return np.reshape(x, (len(x), 8)) @ dense


@program(lambda n: (normal(n, 3), [normal(3, 4), normal(4, 2)]))
def mlp(x, weights):
    for w in weights:
        h = np.ones((x.shape[0], w.shape[1]))
        h += x @ w
        x = np.maximum(h, 0, out=h)
    e = np.exp(x - np.max(x, axis=-1, keepdims=True))
    return e / np.sum(e, axis=-1, keepdims=True)


@program(lambda n: (normal(n, 2, 2, 2), normal(1, 1, 2, 2), normal(3, 3, 2, 2)))
def resnet(x, first, second):
    padded = np.zeros((x.shape[0], x.shape[1] + 2, x.shape[2] + 2, first.shape[3]))
    padded[:, 1:-1, 1:-1, :] = conv2d(x, first)
    y = (padded - np.mean(padded, axis=0)) / np.sqrt(np.std(padded, axis=0) + 1e-5)
    return np.maximum(conv2d(y, second) + x, 0)


@program(lambda n: (normal(n, 3), abs(normal(n, 1)), 0.01))
def nbody(position, mass, dt):
    velocity, energy = np.zeros((len(mass), 3)), np.ndarray(3, dtype=np.float64)
    for step in range(3):
        d = [position[:, k : k + 1].T - position[:, k : k + 1] for k in range(3)]
        inverse = d[0] ** 2 + d[1] ** 2 + d[2] ** 2
        inverse[inverse > 0] = inverse[inverse > 0] ** -1.5
        velocity += np.hstack([(each * inverse) @ mass for each in d]) * dt
        position += velocity * dt
        energy[step] = np.sum(mass * velocity**2) - np.sum(np.triu(mass * mass.T * inverse, 1))
    return energy


@program(lambda n: (positive_definite(n),))
def cholesky(a):
    low = np.zeros(a.shape)
    for i in range(a.shape[0]):
        for j in range(i):
            low[i, j] = (a[i, j] - np.dot(low[i, :j], low[j, :j])) / low[j, j]
        low[i, i] = np.sqrt(a[i, i] - np.dot(low[i, :i], low[i, :i]))
    return low


@program(lambda n: (positive_definite(n),))
def lu(a):
    n = a.shape[0]
    low, up = np.eye(n), np.array(a)
    for k in range(n - 1):
        low[k + 1 :, k] = up[k + 1 :, k] / up[k, k]
        up[k + 1 :] -= np.outer(low[k + 1 :, k], up[k])
    return low, up


@program(lambda n: (normal(n, n),))
def pivoted_lu(a):
    n = len(a)
    order = np.arange(n)
    for k in range(n - 1):
        p = k + np.argmax(np.abs(a[k:, k]))
        a[[k, p]] = a[[p, k]]
        order[k], order[p] = order[p], order[k]
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= a[k + 1 :, k, None] * a[k, k + 1 :]
    return order


@program(lambda n: (positive_definite(n), normal(n)))
def triangular_solve(low, b):
    x = np.zeros(len(b))
    for i in range(len(b)):
        x[i] = (b[i] - low[i, :i] @ x[:i]) / low[i, i]
    return x


@program(lambda n: (normal(n, 3),))
def gramschmidt(a):
    q, r = np.zeros_like(a), np.zeros((a.shape[1], a.shape[1]), dtype=a.dtype)
    for k in range(a.shape[1]):
        r[k, k] = np.sqrt(np.dot(a[:, k], a[:, k]))
        q[:, k] = a[:, k] / r[k, k]
        for j in range(k + 1, a.shape[1]):
            r[k, j] = np.dot(q[:, k], a[:, j])
            a[:, j] -= q[:, k] * r[k, j]
    return q, r


@program(lambda n: (normal(n, 3),))
def householder(a):
    q = np.identity(len(a))
    for k in range(a.shape[1]):
        v = np.zeros(len(a))
        v[k:] = a[k:, k]
        v[k] += np.copysign(np.linalg.norm(v), v[k])
        h = np.eye(len(a)) - 2 * np.outer(v, v) / v.dot(v)
        a, q = h @ a, q.dot(h)
    return q


@program(lambda n: (normal(n) / 4,))
def durbin(r):
    y = np.empty(r.shape[0])
    alpha, beta = -r[0], 1.0
    y[0] = alpha
    for k in range(1, r.shape[0]):
        beta *= 1.0 - alpha * alpha
        alpha = -(r[k] + np.dot(np.flip(r[:k]), y[:k])) / beta
        y[:k] += alpha * np.flip(y[:k])
        y[k] = alpha
    return y


@program(lambda n: (3, float(n), normal(n, 3)))
def correlation(m, count, data):
    deviation = np.std(data, axis=0)
    deviation[deviation <= 0.1] = 1.0
    data -= np.mean(data, axis=0)
    data /= np.sqrt(count) * deviation
    result = np.eye(m, dtype=data.dtype)
    for i in range(m - 1):
        result[i + 1 : m, i] = result[i, i + 1 : m] = data[:, i] @ data[:, i + 1 : m]
    return result


@program(lambda n: (normal(n, 2, 3), normal(3, 3)))
def doitgen(a, c):
    total = np.zeros(a.shape[2])
    for r, q in np.ndindex(a.shape[:2]):
        total[:] = 0
        np.matmul(a[r, q], c, out=total)
        a[r, q] = total


@program(lambda n: (1.5, normal(n, n), normal(n, 3)))
def symm(alpha, a, b):
    c, row = np.ones(b.shape), np.empty((b.shape[1],), dtype=b.dtype)
    for i in range(b.shape[0]):
        for j in range(b.shape[1]):
            c[:i, j] += alpha * b[i, j] * a[i, :i]
            row[j] = b[:i, j] @ a[i, :i]
        c[i, :] += alpha * b[i, :] * a[i, i] + alpha * row
    return c


@program(lambda n: (-2.0, 0.5, n, 2.0))
def mandelbrot(low, high, n, horizon):
    c = np.linspace(low, high, n) + np.linspace(-1, 1, n)[:, None] * 1j
    counts, z = np.zeros(c.shape, dtype=np.int64), np.zeros(c.shape, dtype=np.complex128)
    for step in range(4):
        inside = np.less(abs(z), horizon)
        counts[inside] = step
        z[inside] = z[inside] ** 2 + c[inside]
    counts[counts == 3] = 0
    return z, counts


@program(lambda n: (normal(n, n) * (1 + 1j),))
def julia_with_shrinking_arrays(z):
    rows, columns = np.mgrid[0 : z.shape[0], 0 : z.shape[1]]
    counts = np.zeros(z.shape, dtype=np.int64)
    z, rows, columns = z.flatten(), rows.ravel(), columns.ravel()
    for step in range(3):
        np.multiply(z, z, z)
        np.add(z, 0.3j, z)
        out = abs(z) > 2
        counts[rows[out], columns[out]] = step + 1
        np.logical_not(out, out)
        z, rows, columns = z[out], rows[out], columns[out]
    return counts.T


@program(lambda n: (2, n - 2, normal(2 ** (n - 2)) + 0j))
def stockham(radix, stages, x):
    i, j = np.mgrid[0:radix, 0:radix]
    dft = np.exp(-2.0j * np.pi * i * j / radix)
    y = np.zeros(radix**stages, np.complex128)
    y[:] = x
    ii, jj = np.mgrid[0:radix, 0 : radix**stages]
    for s in range(stages):
        turned = np.transpose(
            np.reshape(y, (radix**s, radix, radix ** (stages - s - 1))), (1, 0, 2)
        )
        d = np.empty((radix, radix**s, radix ** (stages - s - 1)), dtype=np.complex128)
        angle = -2.0j * np.pi * ii[:, : radix**s] * jj[:, : radix**s] / radix ** (s + 1)
        d[:] = np.repeat(np.reshape(np.exp(angle), (radix, radix**s, 1)), d.shape[2], axis=2)
        twiddled = np.reshape(turned, (len(y),)) * np.reshape(d, (len(y),))
        y[:] = np.reshape(dft @ np.reshape(twiddled, (radix, radix ** (stages - 1))), (len(y),))
    return y


@program(lambda n: (np.arange(n + 1, dtype="u4") * 2, integers(n, 2 * n), normal(2 * n), normal(n)))
def spmv(starts, columns, values, x):
    y = np.empty(starts.size - 1, values.dtype)
    for i in range(starts.size - 1):
        y[i] = values[starts[i] : starts[i + 1]] @ x[columns[starts[i] : starts[i + 1]]]
    return y


@program(lambda n: (integers(n, n, 2), normal(n, 2, 2) + 1j, normal(n, 2, 2, 2)))
def scattering(neighbours, g, h):
    sigma = np.zeros(g.shape, np.complex128)
    for a in range(neighbours.shape[0]):
        for b in range(neighbours.shape[1]):
            sigma[a] += (g[neighbours[a, b]] @ h[a, b]) @ h[a, b]
    return sigma


@program(lambda n: (normal(n, n), normal(n, n), 0.1, 0.5))
def cavity_flow(u, v, dt, dx):
    b, p = np.zeros(u.shape), np.zeros(u.shape)
    for _ in range(2):
        old = u.copy()
        b[1:-1, 1:-1] = 1 / dt * (u[1:-1, 2:] - v[:-2, 1:-1]) / (2 * dx)
        for _ in range(2):
            pn = p.copy()
            p[1:-1, 1:-1] = (pn[1:-1, 2:] + pn[2:, 1:-1]) * dx**2 - dx**2 / 4 * b[1:-1, 1:-1]
            p[:, -1], p[0, :], p[-1, :] = p[:, -2], p[1, :], 0
        u[1:-1, 1:-1] = old[1:-1, 1:-1] - dt / dx * (p[1:-1, 2:] - p[1:-1, :-2])
        u[-1, :] = 1
    return p


@program(lambda n: (normal(n, 2, 4), normal(n + 1, 2, 4), 0.15))
def vadv(u, w, rate):
    i, j, depth = u.shape
    c, d = np.ndarray((i, j, depth), dtype=u.dtype), np.ndarray((i, j, depth), dtype=u.dtype)
    data = np.ndarray((i, j), dtype=u.dtype)
    c[:, :, 0], d[:, :, 0] = 0.25 * (w[1:, :, 0] + w[:-1, :, 0]), rate * u[:, :, 0]
    for k in range(1, depth):
        divided = 1.0 / (3 - c[:, :, k - 1] * w[1:, :, k])
        c[:, :, k] = w[:-1, :, k] * divided
        d[:, :, k] = (u[:, :, k] - d[:, :, k - 1]) * divided
    data[:] = d[:, :, -1]
    for k in range(depth - 2, -1, -1):
        data[:] = d[:, :, k] - c[:, :, k] * data[:, :]
        u[:, :, k] = rate * data


@program(lambda n: (normal(n + 2, n + 1, 2),))
def hdiff(field):
    out = np.empty((field.shape[0] - 4, field.shape[1] - 2, field.shape[2]))
    lap = 4.0 * field[1:-1, 1:-1] - field[2:, 1:-1] - field[:-2, 1:-1] - field[1:-1, 2:]
    flux = lap[1:] - lap[:-1]
    flux = np.where(flux * (field[2:-1, 1:-1] - field[1:-2, 1:-1]) > 0, 0, flux)
    out[:, :, :] = field[2:-2, 1:-1] - 0.1 * (flux[1:] - flux[:-1])
    return out


@program(lambda n: (integers(4, n).astype("i4"),))
def nussinov(bases):
    n = len(bases)
    table = np.zeros((n, n), np.int32)
    for i in range(n - 1, -1, -1):
        for j in range(i + 1, n):
            paired = table[i + 1, j - 1] + ((bases[i] + bases[j] == 3) & (i < j - 1))
            table[i, j] = np.maximum(table[i, j - 1], paired)
            table[i, j] = np.max(table[i, i:j] + table[i + 1 : j + 1, j], initial=table[i, j])
    return table


@program(lambda n: (integers(n, 2, 7), abs(normal(7)), n))
def floyd_warshall(edges, lengths, n):
    path = np.full((n, n), np.inf)
    np.minimum.at(path, tuple(edges), lengths)
    np.fill_diagonal(path, 0)
    for k in range(n):
        path[:] = np.minimum(path[:], np.add.outer(path[:, k], path[k, :]))
    return path


@program(lambda n: (normal(9), abs(normal(9)), n))
def azimuthal(data, radius, count):
    result, top = np.zeros(count), radius.max()
    for i in range(count):
        ring = np.logical_and(top * i / count <= radius, radius < top * (i + 1) / count)
        result[i] = data[ring].sum()
    return result


@program(lambda n: (integers(256, n).astype("u1"),))
def crc(data):
    table = np.zeros(256, np.uint16)
    for i in range(256):
        table[i] = (i * 0x1021) & 0xFFFF
    state = np.uint16(0xFFFF)
    for byte in data:
        state = table[(state ^ byte) & 0xFF] ^ (state >> 8)
    return state


@program(lambda n: (normal(2, n, n), normal(n, 2), np.array([0.5j, 2.0])))
def contour(h, y, points):
    total = np.zeros(y.shape, dtype=np.complex128)
    for z in points:
        t = np.zeros(h.shape[1:], dtype=np.complex128)
        for k in range(len(h)):
            t += np.power(z, 0.5 - k) * h[k]
        total += z * np.linalg.solve(t, y)
    return total


@program(lambda n: (normal(n, 2), 2))
def kmeans(points, k):
    centres = np.empty((k, points.shape[1]))
    centres[:] = points[:k]
    for _ in range(2):
        nearest = ((points[:, None] - centres) ** 2).sum(-1).argmin(1)
        hot = np.zeros((len(points), k))
        hot[np.arange(len(points)), nearest] = 1
        centres = hot.T @ points / hot.sum(0)[:, None]
    return centres, np.eye(k)[nearest]


@program(lambda n: (integers(3, n), normal(n)))
def histogram(labels, weights):
    counts, sums = np.zeros(3, int), np.zeros(3)
    for label, weight in zip(labels, weights, strict=True):
        counts[label] += 1
        sums[label] += weight
    return counts, sums


@program(lambda n: (np.log(abs(normal(3, 3))), normal(n, 3)))
def viterbi(transition, emission):
    steps, states = emission.shape
    score, back = np.full((steps, states), -np.inf), np.zeros((steps, states), dtype=int)
    score[0] = emission[0]
    for t in range(1, steps):
        options = score[t - 1][:, None] + transition
        back[t], score[t] = options.argmax(0), options.max(0) + emission[t]
    path = np.empty(steps, dtype=int)
    path[-1] = score[-1].argmax()
    for t in reversed(range(steps - 1)):
        path[t] = back[t + 1, path[t + 1]]
    return path


@program(lambda n: (normal(2), 0.1, n))
def runge_kutta(start, dt, steps):
    def slope(y):
        return np.array([y[1], -np.sin(y[0])])

    ys = np.zeros((steps + 1, *start.shape))
    ys[0] = start
    for i in range(steps):
        ys[i + 1] = ys[i] + dt * slope(ys[i] + dt / 2 * slope(ys[i]))
    return ys


@program(lambda n: (normal(n), 0.1))
def kalman(readings, noise):
    x, p, out = np.zeros(2), np.eye(2), np.empty((len(readings), 2))
    f, h = np.array([[1, noise], [0, 1]]), np.array([[1.0, 0]])
    for t, reading in enumerate(readings):
        x, p = f @ x, f @ p @ f.T + noise * np.eye(2)
        gain = p @ h.T @ np.linalg.inv(h @ p @ h.T + noise)
        x += gain @ (reading - h @ x)
        p -= gain @ h @ p
        out[t] = x
    return out


@program(lambda n: (np.sort(normal(n)), normal(n)))
def finite_elements(nodes, load):
    n = nodes.size
    k = np.zeros((n, n))
    for e in range(n - 1):
        k[np.ix_([e, e + 1], [e, e + 1])] += np.array([[1, -1], [-1, 1]]) / (
            nodes[e + 1] - nodes[e]
        )
    k[np.diag_indices(n)] += 1
    u = np.zeros(n)
    u[1:] = np.linalg.solve(k[1:, 1:], load[1:])
    return u


@program(lambda n: (normal(n, 4),))
def attention(x):
    n, d = x.shape
    code = np.zeros((n, d))
    angle = np.arange(n)[:, None] / 100 ** (np.arange(0, d, 2) / d)
    code[:, 0::2], code[:, 1::2] = np.sin(angle), np.cos(angle)
    code += x
    scores = code @ code.T / np.sqrt(d)
    scores[np.triu(np.ones((n, n), bool), 1)] = -np.inf
    return np.exp(scores) @ x


@program(lambda n: (integers(2, n, n).astype(bool),))
def life(board):
    padded = np.zeros(np.array(board.shape) + 2, np.uint8)
    padded[1:-1, 1:-1] = board
    count = sum(np.roll(padded, (i, j), (0, 1)) for i in (-1, 0, 1) for j in (-1, 0, 1)) - padded
    return ((count == 3) | (padded == 1) & (count == 2))[1:-1, 1:-1]


@program(lambda n: (normal(n, 2),))
def pairwise(points):
    n = len(points)
    d = np.zeros((n, n))
    i, j = np.triu_indices(n, 1)
    d[i, j] = np.linalg.norm(points[i] - points[j], axis=1)
    d += d.T
    d.flat[:: n + 1] = points[:, 0]
    return d
