"""With `check_finite`, has a run fail at the first lowered op that makes inf or NaN of finite inputs."""

from castwise.graph_rewrite.stages import Reach, Stage, each_body

from . import apply, decide

STAGE = Stage("checks", Reach.LOWERED, each_body(decide.decide), apply.apply)
