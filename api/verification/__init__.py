"""The run-time check: measures a graph on the real inputs of a call, before that call runs."""
