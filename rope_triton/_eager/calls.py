"""A whole call in plain PyTorch, with every check."""

from typing import Any

import torch

from rope_triton._core import checks, memory, modes, results, torch_private, write_rules
from rope_triton._core.call import NEW, Call, Tensors
from rope_triton._eager import backend, heads


def run(tensors: Tensors, options: tuple[Any, ...], offset: int) -> Any:
    call = Call.unpack(tensors, options, offset)
    checks.check_types(call)
    checks.check_packed(call)
    call, v = results.unpacked(call)
    checks.check_shapes(call)
    has_memory = modes.all_plain(tensors) and not torch_private.is_watched()
    if has_memory:
        memory.check_storages(call)
    if call.job == NEW:
        return heads.rotated(call) if v is None else (*heads.rotated(call), v)
    write_rules.check_write(call)
    if write_rules.is_differentiable(call):
        return write_rules.overwrite(call, heads.rotated)
    if has_memory:
        memory.check_writes(call, v)
    with torch.no_grad():
        backend.execute(call)
    return results.with_results(call, v)[1]
