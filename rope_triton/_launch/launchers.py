"""A plan's last step: the launch, with the tile of the call's size."""

import bisect
import functools
from typing import Any

from rope_triton._core.call import Call
from rope_triton._core.symbols import Script, code_of
from rope_triton._core.validators import FP8
from rope_triton._launch import runtime, tiles, tuner
from rope_triton._launch.binding import Binding
from rope_triton._launch.placeholders import Launcher


def add_launch(script: Script, binding: Binding, call: Call) -> None:
    device = call.q.device
    with runtime.on_device(device):
        for field, x in call.operands().items():
            if x.dtype in FP8 and not runtime.supports_fp8(x.dtype):
                raise TypeError(
                    f"{call.name_of(field)} is {x.dtype}, "
                    f"which {runtime.device_name(device)} cannot convert to"
                )
        binding = binding._replace(dependent_launch=call.pdl and runtime.has_dependent_launch())

    # Each bucket compiles, and perhaps tunes, when a call first falls into it.
    def launch_first(bucket: int, tokens: int, values: tuple[Any, ...]) -> None:
        if tokens == 0:
            return
        with runtime.on_device(device):
            fitted, is_final = binding, True
            if binding.sums is None:
                tile, is_final = tuner.choose_tile(tiles.BUCKETS[bucket], tokens, binding, call)
                fitted = tiles.fit(tile, binding)
            launch = runtime.make_launcher(fitted, device)
        if is_final:
            launchers[bucket] = launch
        launch(tokens, values)

    limits = [
        bucket.most_elements // tiles.token_elements(binding) for bucket in tiles.BUCKETS[:-1]
    ]
    launchers: list[Launcher] = [functools.partial(launch_first, i) for i in range(len(limits) + 1)]
    tokens = code_of(binding.batch.tokens.value)
    bucket = (
        "0" if binding.sums else f"{script.constant(bisect.bisect_left)}({tuple(limits)}, {tokens})"
    )
    script.add(
        f"{script.constant(launchers)}[{bucket}]({tokens}, {code_of(runtime.values_of(binding))})"
    )
