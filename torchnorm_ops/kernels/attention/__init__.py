"""Jagged HSTU attention.

A program owns BLOCK tokens of one head of one sequence, and streams past them, STEP at a time, the
tokens that the mask connects them to. Each result has one owner, so there are no atomics.
"""
