"""array-api-strict, without writes, and without the parts of the standard that a library may leave out."""

import array_api_strict as xp

xp.set_array_api_strict_flags(api_version="2025.12", boolean_indexing=False, data_dependent_shapes=False)
for name in "setitem iadd iand ifloordiv ilshift imatmul imod imul ior ipow irshift isub itruediv ixor".split():  # noqa: SIM905
    delattr(type(xp.zeros(1)), f"__{name}__")
