"""A target is a module for one parser, with `check(data)`, `SEEDS`, `WORDS` and `mutate(data, chance)`.

`check` may refuse its input with a `TensordError`. Any other exception is a finding.
"""

import importlib
import pkgutil
from json import dumps  # the name json goes to the target of that name

NAMES = [module.name for module in pkgutil.iter_modules(__path__)]


def load(name):
    return importlib.import_module(f"{__name__}.{name}")


def run(target, data):
    """Whether the input was accepted."""
    from tensord.spec.errors import TensordError, to_problem  # atheris instruments only what is imported after it

    try:
        target.check(data)
    except TensordError as error:
        if error.status >= 500:
            raise
        dumps(to_problem(error), allow_nan=False)
        return False
    return True
