"""A short tour of opreg: define ops, differentiate them and capture them. It needs no download."""

import numpy as np

import opreg
from opreg import custom_op


@custom_op("tour::softplus(Tensor x) -> Tensor")
def softplus(x):  # The body is the CPU kernel. It gets NumPy arrays.
    return np.logaddexp(x, 0)


@softplus.impl("Abstract")  # Shapes without data.
def _(x):
    return np.empty_like(x)


@softplus.impl("Autograd", saves=["x"])
def _(ctx, grad):
    return grad / (1 + np.exp(-ctx.inputs.x))


@custom_op("tour::append(Tensor(a!) cache, Tensor row, SymInt at) -> ()")
def append(cache, row, at):  # `(a!)` says that it writes `cache`.
    cache[at] = row


def step(cache, x, at):
    append(cache, softplus(x), at)
    return cache.sum(axis=0)


def main():
    print("1. Call an op like a function.\n")
    print("softplus([-1, 0, 1]) =", softplus(np.array([-1.0, 0.0, 1.0])))

    print("\n2. A second kernel for one key is refused, with both locations.\n")
    try:
        softplus.impl("CPU")(lambda x: np.log1p(np.exp(x)))
    except opreg.DuplicateRegistrationError as error:
        print(error)

    print("\n3. Take a gradient.\n")
    x = opreg.tensor([-1.0, 0.0, 1.0], requires_grad=True)
    softplus(x).sum().backward()
    print("x.grad =", x.grad)

    print("\n4. Capture a function. The op that writes is one functional node.\n")
    cache = np.zeros((4, 3))
    graph = opreg.capture(step)(cache, np.zeros(3), np.int64(0))
    print(graph)

    print("\n5. Run the graph. It writes the cache in place.\n")
    for at in range(2):
        graph(cache, np.full(3, float(at)), np.int64(at))
    print(cache)
    print("copies:", graph.copies())


if __name__ == "__main__":
    main()
