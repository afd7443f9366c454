"""The objects that `td.connect` returns: a service, with its named tensors and its saved programs."""
