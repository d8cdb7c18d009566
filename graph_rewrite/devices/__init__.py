"""What a device can do, and at what cost."""
