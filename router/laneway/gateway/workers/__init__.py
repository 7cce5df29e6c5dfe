"""Several processes behind the same ports, as one gateway."""
