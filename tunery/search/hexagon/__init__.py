"""What Hexagon's rules are made of."""
