"""Facts about a graph. Nothing here changes one."""
