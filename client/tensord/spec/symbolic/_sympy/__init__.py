"""The algebra behind symbolic sizes.

An integer expression is an expanded SymPy polynomial whose atoms are the classes in `expressions.py`. SymPy's `Max`,
`floor` and relations are not used, because they query its assumption system, which takes milliseconds and has no upper
bound. Here, every simplification has a bounded cost.
"""
