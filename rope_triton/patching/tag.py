"""The note that travels from a rotary module to the layers, as an attribute of its cos table."""

from typing import Any, NamedTuple

from torch import Tensor

from rope_triton.patching.probing import Form
from rope_triton.patching.report import PatchReport

ATTRIBUTE = "_rope_triton_tag"


class Tag(NamedTuple):
    """Any operation on the table gives a tensor without the tag, whose values the kernel reads."""

    report: PatchReport
    form: Form
    partner: Tensor | None = None  # the sin table made with this one
    version: int | None = None  # the sum of both tables' version counters, to notice edits in place
    angles: tuple[Any, ...] | None = None  # `apply_rope`'s freqs, positions, scale and axes
