"""What the row kernels of all families are built from, and how they are launched."""
