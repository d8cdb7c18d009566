"""The patch that puts a CastwiseMatMul in a stock op's place."""

from __future__ import annotations

import dataclasses
from typing import Any

from tensorflow.core.framework.types_pb2 import DT_BFLOAT16, DT_FLOAT, DT_INT32

from castwise.graph_rewrite.graph import own_matmul

from .builder import Builder
from .patch import Patch


@dataclasses.dataclass
class MatMul(Patch):
    # The fields of its `own_matmul.Form`.
    order: tuple[int, ...]
    attributes: tuple[tuple[str, Any], ...]
    is_float32: bool

    def write(self, build: Builder) -> None:
        stock, form = build.edit(self.name), own_matmul.Form(self.order, self.attributes)
        inputs, controls = [stock.input[index] for index in self.order], stock.input[len(self.order) :]
        attributes = own_matmul.attributes(
            form, self.name, DT_FLOAT if self.is_float32 else DT_BFLOAT16, False
        )
        attributes["Tin"] = [DT_BFLOAT16, DT_BFLOAT16, DT_INT32][: len(inputs)]
        build.op(own_matmul.OP, inputs, name=self.name, after=[name[1:] for name in controls], **attributes)
        for key in (key for key in stock.attr if key.startswith("_")):
            build.edit(self.name).attr[key].CopyFrom(stock.attr[key])
