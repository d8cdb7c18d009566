"""The mixed-precision pass. `pipeline.rewrite_graph` is the place to start reading."""
