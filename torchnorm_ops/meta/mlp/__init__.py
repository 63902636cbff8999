"""The gated MLP: the whole block, its three matmuls with epilogues, and its activation."""
