"""Running a `torch.nn.Module` in JAX. Of these files, only `bound` can be imported without PyTorch.

The module runs once, on tensors that have a shape but no data, and each operation that it asks of
PyTorch is done in JAX instead. So it is traced, as any JAX function is.
"""
