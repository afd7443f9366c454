"""The algebra behind symbolic sizes.

An integer is a SymPy polynomial, always expanded, over atoms of our own. SymPy's `Max`, `floor` and relations ask its
assumption system, which takes milliseconds, and without a bound. Here each simplification has a bounded cost.
"""
