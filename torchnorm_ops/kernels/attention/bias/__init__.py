"""The relative bias: its tables, the lookups in them, and their gradients."""
