"""The folder that `castwise run` puts on PYTHONPATH, so that Python imports its `sitecustomize`."""
