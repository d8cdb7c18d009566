"""What is particular to each family of optimizers. These subclass them, so they use their private parts."""
