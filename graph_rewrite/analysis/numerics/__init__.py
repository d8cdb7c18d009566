"""What 16 bits would do to a program's numbers."""
