"""Building for Hexagon, and running the result under qemu."""
