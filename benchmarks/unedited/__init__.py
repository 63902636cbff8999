"""Times `fuse` and the compile backend on code that knows nothing of our ops."""
