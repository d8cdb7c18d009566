"""Runs a SavedModel on a row of ones through TensorFlow's C API, and so through `LoadSavedModel` in C++.

c_loader.py FOLDER INPUT OUTPUT WIDTH
"""

import ctypes
import importlib.util
import sys
from ctypes import c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

site = Path(importlib.util.find_spec("tensorflow").origin).parents[1]
places = ("tensorflow/libtensorflow_cc.so.2", "tensorflow*/python/_pywrap_tensorflow_internal.so")
library = ctypes.CDLL(str(next(path for place in places for path in site.glob(place))), ctypes.RTLD_GLOBAL)


def call(name, *arguments, result=c_void_p):
    function = getattr(library, f"TF_{name}")
    function.restype = result
    value = function(*arguments)
    return c_void_p(value) if result is c_void_p else value


class Output(ctypes.Structure):
    _fields_ = (("op", c_void_p), ("index", c_int))


def output(name):
    op, index = name.split(":")
    return ctypes.byref(Output(call("GraphOperationByName", graph, op.encode()), int(index)))


def check():
    assert not call("GetCode", status, result=c_int), call("Message", status, result=c_char_p)


folder, given, wanted, width = *sys.argv[1:4], int(sys.argv[4])
status, graph, tags = call("NewStatus"), call("NewGraph"), (c_char_p * 1)(b"serve")
options = call("NewSessionOptions")
session = call("LoadSessionFromSavedModel", options, None, folder.encode(), tags, 1, graph, None, status)
check()
row = (c_float * width)(*[1] * width)
x, y = call("AllocateTensor", 1, (c_int64 * 2)(1, width), 2, c_size_t(4 * width)), c_void_p()
ctypes.memmove(call("TensorData", x), row, 4 * width)
feed, fetch = (output(given), ctypes.byref(x), 1), (output(wanted), ctypes.byref(y), 1)
call("SessionRun", session, None, *feed, *fetch, None, 0, None, status)
check()
ctypes.memmove(row, call("TensorData", y), 4 * width)
print([list(row)])
