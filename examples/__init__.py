"""Modules, masks and models built on the public ops of torchnorm-ops.

This package is `examples` in a checkout and `torchnorm_examples` once installed, so its imports are relative.
"""
