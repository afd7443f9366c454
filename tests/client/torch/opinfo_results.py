"""Put results that PyTorch leaves partly open, such as the signs of eigenvectors, into a form that can be compared.

Each function takes a sample and what the call showed, which is its results and then its operands. It must keep all that
PyTorch does specify, so that a wrong result still differs.
"""


def _projectors(vectors):
    """Return each column's outer product with itself, which fixes the column up to its phase."""
    return vectors[..., :, None, :] * vectors[..., None, :, :].conj()


def _svd_of(u, values, vh):
    """The factors must be orthonormal and make up the matrix. That leaves open only what PyTorch does."""
    count = values.shape[-1]
    return [values, u.mH @ u, vh @ vh.mH, (u[..., :count] * values[..., None, :]) @ vh[..., :count, :]]


def _linalg_svd(sample, results):
    return [*_svd_of(*results[:3]), *results[3:]]


def _svd(sample, results):
    u, values, v, *operands = results
    return [*_svd_of(u, values, v.mH), *operands]


def _eigh(sample, results):
    values, vectors, *operands = results
    return [values, vectors.mH @ vectors, (vectors * values[..., None, :]) @ vectors.mH, *operands]


def _eigenvalue_order(values):
    """Order by a projection that tells a conjugate pair apart, and that rounding is unlikely to change."""
    return (values.real + 0.618 * values.imag).argsort()


def _eigvals(sample, results):
    values, *operands = results
    return [values.gather(-1, _eigenvalue_order(values)), *operands]


def _eig(sample, results):
    values, vectors, *operands = results
    vectors = vectors.take_along_dim(_eigenvalue_order(values)[..., None, :], -1)
    return [*_eigvals(sample, [values]), _projectors(vectors), *operands]


def _selection(dim_position):
    """Any of several equal elements may be selected, so the indices are replaced by the elements that they point to."""

    def form(sample, results):
        values, indices, x = results
        dim = sample.kwargs.get("dim", sample.args[dim_position] if len(sample.args) > dim_position else -1)
        if not x.ndim:
            return results
        indices = indices if indices.ndim == x.ndim else indices.unsqueeze(dim)
        is_repeated = indices.sort(dim).values.diff(dim=dim) == 0
        return [values, x.gather(dim, indices), is_repeated, x]

    return form


FORMS = {
    "linalg.svd": _linalg_svd,
    "svd": _svd,
    "linalg.eigh": _eigh,
    "linalg.eig": _eig,
    "linalg.eigvals": _eigvals,
    "kthvalue": _selection(1),
    "topk": _selection(1),
    "mode": _selection(0),
}


def canonical(name, sample, results):
    return FORMS[name](sample, results) if name in FORMS else results
