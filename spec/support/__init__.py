"""What runs the specification, and what its lessons are written with."""
