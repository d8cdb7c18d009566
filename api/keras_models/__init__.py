"""`initialize`: mixed precision for one Keras model and its optimizer."""
