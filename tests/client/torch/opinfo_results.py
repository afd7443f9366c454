"""Put results that PyTorch leaves partly open, such as the signs of eigenvectors, into a form that can be compared.

Each function takes a sample and what the call showed, which is its results and then its operands. It must keep all that
PyTorch does specify, so that a wrong result still differs.
"""

FORMS = {}


def canonical(name, sample, results):
    return FORMS[name](sample, results) if name in FORMS else results
