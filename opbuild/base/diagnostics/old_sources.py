"""Knows how sources fail that were written for an older torch, gcc or CUDA."""

from __future__ import annotations

import re

from opbuild.base.diagnostics.problems import Kind, Problem

# What torch has removed, as a compiler's error shows it, and what takes its place.
_REMOVED = {
    r"\bTHC(?:UNN)?/\w+\.(?:h|hpp|cuh)\b": "include <ATen/cuda/CUDAContext.h> in its place",
    r"\bTH(?:NN)?/\w+\.h(?:pp)?\b": "include <ATen/ATen.h> in its place",
    r"DeprecatedTypeProperties\b.*\b(?:c10|at)::ScalarType": "dispatch on x.scalar_type() in the place of x.type()",
    r"\bAT_CHECK\b": "write TORCH_CHECK in the place of AT_CHECK",
    r"\bTHCudaCheck\b": "write C10_CUDA_CHECK, from <c10/cuda/CUDAException.h>, in the place of THCudaCheck",
    r"\bTHCCeilDiv\b": "write at::ceil_div, from <ATen/ceil_div.h>, in the place of THCCeilDiv",
    r"\bTHCuda(?:Malloc|Free)\b": "use c10::cuda::CUDACachingAllocator::raw_alloc and raw_delete",
    r"\bTHCState\w*\b": "take THCState out, and get the stream from at::cuda::getCurrentCUDAStream()",
    r"(?:jit\b.*\bRegisterOperators|RegisterOperators\b.*\bjit)\b": "register the operators with TORCH_LIBRARY",
}
_IS_UNKNOWN = r"(?=.*(?:not name a|not (?:been )?declared|not a member|no (?:member|type)|unknown type|unde[cf]))"
_STANDARD_HEADERS = {
    r"u?int(?:_fast|_least)?(?:8|16|32|64|ptr)_t|U?INT(?:8|16|32|64)_M(?:AX|IN)": "cstdint",
    r"(?:FLT|L?DBL)_(?:MAX|MIN|EPSILON)": "cfloat",
}

# Rows for the table of diagnostics. Each group is what `explained` looks up.
DIAGNOSTICS = (
    *((rf"error:.*?({pattern})", Kind.REMOVED_FROM_TORCH) for pattern in _REMOVED),
    *((rf"error:{_IS_UNKNOWN}[^;]*?['\"‘]({pattern})['\"’]", Kind.STANDARD_HEADER) for pattern in _STANDARD_HEADERS),  # noqa: RUF001
)


def explained(problem: Problem, output: str) -> Problem:
    """Return the problem with the subject that its advice needs. `output` is all that the tool printed."""
    table = {Kind.REMOVED_FROM_TORCH: _REMOVED, Kind.STANDARD_HEADER: _STANDARD_HEADERS}.get(problem.kind)
    if table:
        return problem._replace(subject=next(text for key, text in table.items() if re.search(key, problem.subject)))
    is_kernel_template = problem.kind is Kind.SYMBOL and re.match(r"void .*<.*>\(", problem.subject)
    return problem._replace(kind=Kind.HIDDEN_KERNEL) if is_kernel_template and "hidden symbol" in output else problem
