"""How the row kernels are tiled: the rules for any GPU, and an H100's exceptions."""
