"""What any attention kernel does with a tile: load it, mask it, weigh it, and pick the next."""
