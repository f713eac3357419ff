"""Compiles the kernels of some nets for a GPU that need not be present, and prints their sizes.

It is a program of its own, since Triton's interpreter and its compiler exclude each other.
"""

import contextlib
import json
import sys
from unittest import mock

import torch
import triton
from backend_comparison import evaluate_on_path, sample_candidates, sample_trials
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type
from triton_nets import COMPILED_NETS

from torch_dfo.core.candidates import DenseCandidates, RankOneCandidates


def record_launches(params, closure):
    """For each kernel, the arguments of its first launch."""
    launches = {}

    def record_launch(kernel, *arguments, grid, warmup, **options):
        launches.setdefault(kernel, (arguments, options))

    requests = (
        sample_candidates(params, DenseCandidates, 1),
        sample_candidates(params, RankOneCandidates),
    )
    with mock.patch.object(JITFunction, "run", record_launch):
        for request in (*requests, sample_trials(params, 3)):
            # No kernel runs, so the results are arbitrary.
            with contextlib.suppress(IndexError, ValueError):
                evaluate_on_path(params, closure, "fused on triton", request)
    return launches


def compile_kernel(kernel, arguments, options, capability):
    """Specializes as a launch does: on alignment, and on integers that are 1."""
    signature, constants, attributes = {}, {}, {}
    for index, (parameter, value) in enumerate(zip(kernel.params, arguments, strict=True)):
        signature[parameter.name] = mangle_type(value)
        if parameter.do_not_specialize:
            continue
        if torch.is_tensor(value) or value % 16 == 0:
            attributes[index,] = [["tt.divisibility", 16]]
        elif value == 1:
            signature[parameter.name], constants[parameter.name] = "constexpr", 1
    source = ASTSource(kernel, signature, constants, attributes)
    return triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)


if __name__ == "__main__":
    for name, create_net in COMPILED_NETS.items():
        for kernel, launch in record_launches(*create_net()).items():
            for capability in map(int, sys.argv[1:]):
                binary = compile_kernel(kernel, *launch, capability)
                sizes = {"cubin": len(binary.asm["cubin"]), "shared": binary.metadata.shared}
                print(
                    json.dumps({"net": name, "kernel": kernel.__name__, "sm": capability} | sizes)
                )
