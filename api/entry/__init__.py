"""The ways to turn castwise on."""
