"""Install the mock CUDA device from ../shared/pretend_gpu, in a process that has not imported miniddpm yet.

The mock's slowest parts are replaced with faster equivalents. Its checks and its log are unchanged.
"""

import sys
from contextlib import nullcontext
from functools import cache
from types import SimpleNamespace

import pretend_cuda
import torch
from torch.utils._python_dispatch import _disable_current_modes

MATRIX_OPERATORS = "convolution convolution_backward conv2d linear matmul mm addmm bmm baddbmm".split()
HALF_DTYPES = {torch.float16, torch.bfloat16}


def map_leaves(func, tree):
    if type(tree) in (list, tuple):
        return type(tree)([map_leaves(func, item) for item in tree])
    if type(tree) is dict:
        return {key: map_leaves(func, item) for key, item in tree.items()}
    return func(tree)


def list_leaves(tree):
    leaves = []
    map_leaves(leaves.append, tree)
    return leaves


def disable_active_modes():
    return _disable_current_modes() if torch._C._len_torch_dispatch_stack() else nullcontext()


def list_frames():
    "Return the file names and line numbers of `traceback.extract_stack()`, without reading the source files."
    frames, frame = [], sys._getframe(1)
    while frame:
        frames.append(SimpleNamespace(filename=frame.f_code.co_filename, lineno=frame.f_lineno))
        frame = frame.f_back
    return frames[::-1]


class Float32Operator:
    "Computes `operator` on half-precision tensors in float32, as a GPU accumulates. The CPU's half kernels are slow."

    def __init__(self, operator):
        self.operator = operator

    def __getattr__(self, name):
        return getattr(self.operator, name)

    def __call__(self, *args, **kwargs):
        dtype, *other_dtypes = {x.dtype for x in args if torch.is_tensor(x)}
        if other_dtypes or dtype not in HALF_DTYPES or kwargs.keys() - {"alpha", "beta"}:
            return self.operator(*args, **kwargs)  # mixed dtypes must still raise
        result = self.operator(*[x.float() if torch.is_tensor(x) else x for x in args], **kwargs)
        return map_leaves(lambda x: x if x is None else x.to(dtype), result)


@cache
def wrap_operator(operator):
    return Float32Operator(operator) if operator.overloadpacket.__name__ in MATRIX_OPERATORS else operator


def install(capability=(8, 0)):
    # ATen arguments are plain containers, which do not need torch's general pytree functions.
    pretend_cuda.tree_map, pretend_cuda.tree_leaves = map_leaves, list_leaves
    pretend_cuda._disable_current_modes = disable_active_modes
    pretend_cuda.traceback = SimpleNamespace(extract_stack=list_frames)
    pretend_cuda._Mode.__torch_dispatch__ = pretend_cuda._Mode.__torch_dispatch__.__wrapped__  # omits dynamo's guard
    run_operator = pretend_cuda._run
    pretend_cuda._run = lambda operator, args, kwargs: run_operator(wrap_operator(operator), args, kwargs)
    pretend_cuda.install(capability)
