"""The sizes of tensors, and the values that follow from them."""
