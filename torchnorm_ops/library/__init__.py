"""How an op is registered with PyTorch: schemas, dispatch, autograd, the seed and sharding."""
