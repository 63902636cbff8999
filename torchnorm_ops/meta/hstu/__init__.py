"""Jagged attention, and the two halves of an HSTU layer."""
