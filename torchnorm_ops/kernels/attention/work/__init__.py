"""Dividing a call among programs: the tile sizes, the plan with its checks, and the lists of visits."""
