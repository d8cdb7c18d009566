"""What castwise needs of Keras's private parts, for every generation of Keras."""
