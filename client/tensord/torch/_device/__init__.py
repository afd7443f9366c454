"""The PyTorch device `tensord`, whose tensors stay on a service.

Its tensors are plain `torch.Tensor`s, so PyTorch itself handles sizes, strides, views and autograd. A tensor's storage
holds a lazy value in place of memory, and the kernels record steps that compute new values.
"""
