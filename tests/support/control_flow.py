"""Builds branches and loops in their v1 or v2 form."""

import contextlib

from support import v1


@contextlib.contextmanager
def control_flow(version):
    was_v2 = v1.control_flow_v2_enabled()
    (v1.enable_control_flow_v2 if version == 2 else v1.disable_control_flow_v2)()
    try:
        yield
    finally:
        (v1.enable_control_flow_v2 if was_v2 else v1.disable_control_flow_v2)()
