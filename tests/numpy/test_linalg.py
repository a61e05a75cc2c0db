"""What the table cannot show of einsum and the solvers: random subscripts and singular points."""

import numpy as np
import pytest

import opreg
import opreg.numpy as xp


def gradient(function, values):
    x = opreg.tensor(np.array(values, float), requires_grad=True)
    return opreg.grad([function(x)], [x])[0].numpy()


def random_einsum(rng):
    sizes = dict(zip("abcDE", rng.integers(0, 4, 5) + (rng.random(5) < 0.8), strict=True))
    terms, operands = [], []
    for _ in range(rng.integers(1, 4)):
        letters = list(rng.choice(list(sizes), rng.integers(0, 4)))
        own = {letter: 1 if rng.random() < 0.15 else size for letter, size in sizes.items()}
        shape = [own[letter] for letter in letters]
        if rng.random() < 0.3:
            at = rng.integers(0, len(letters) + 1)
            letters.insert(at, "...")
            shape[at:at] = [3, 1, 2][rng.integers(0, 4) :]
        terms.append("".join(letters))
        operands.append(rng.integers(-9, 9, shape))
    subscripts = ",".join(terms)
    if rng.random() < 0.7:
        used = [letter for letter in sizes if letter in subscripts and rng.random() < 0.6]
        subscripts += "->" + "".join(rng.permutation([*used, "..."]))
    return subscripts, operands


def test_random_einsums_and_their_decompositions_equal_numpy():
    rng, composite = np.random.default_rng(0), opreg.ops.opreg.einsum.kernel("Composite")
    for _ in range(400):
        subscripts, operands = random_einsum(rng)
        want, tensors = np.einsum(subscripts, *operands), list(map(xp.asarray, operands))
        for got in (np.einsum(subscripts, *tensors), composite(subscripts, tensors, None)):
            np.testing.assert_array_equal(got.numpy(), want, err_msg=subscripts, strict=True)


def test_the_gradient_of_a_singular_determinant_is_its_cofactors():
    np.testing.assert_allclose(gradient(np.linalg.det, [[1, 2], [2, 4]]), [[4, -2], [-2, 1]])
    np.testing.assert_allclose(gradient(np.linalg.det, [[0, 1], [0, 0]]), [[0, 0], [-1, 0]])


def test_equal_values_do_no_harm_while_the_vectors_are_unused():
    total = gradient(lambda x: np.linalg.eigh(x).eigenvalues.sum(), np.eye(3))
    np.testing.assert_array_equal(total, np.eye(3))
    largest = gradient(lambda x: np.linalg.svd(x).S[0], np.diag([2.0, 0, 0])[:2])
    np.testing.assert_array_equal(largest, [[1, 0, 0], [0, 0, 0]])


@pytest.mark.parametrize(
    "function", [lambda x: np.linalg.svd(x).U.sum(), lambda x: np.linalg.qr(x, "complete").Q.sum()]
)
def test_vectors_that_only_complete_a_basis_have_no_gradient(function):
    with pytest.raises(opreg.GradientError, match="reduced factors"):
        gradient(function, [[1, 2], [3, 5], [7, 1]])


@pytest.mark.parametrize("function", [np.linalg.inv, np.linalg.cholesky])
def test_a_singular_matrix_raises_numpys_error(function):
    with pytest.raises(np.linalg.LinAlgError) as raised:
        function(xp.zeros((2, 2)))
    assert isinstance(raised.value, opreg.OpregError)


def test_no_gradient_passes_silently_through_a_transform():
    with pytest.raises(opreg.GradientError):
        gradient(lambda x: np.fft.irfft(np.fft.rfft(x)).sum(), [1, 2, 3, 4])
