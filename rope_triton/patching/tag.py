"""The note that travels from a rotary module to the layers, as an attribute of its cos table."""

from typing import Any

from torch import Tensor

from rope_triton.patching.probing import Form
from rope_triton.patching.report import PatchReport

ATTRIBUTE = "_rope_triton_tag"


class Tag:
    """Any operation on the table gives a tensor without the tag, whose values the kernel reads."""

    __slots__ = ("angles", "form", "report", "tables", "turns", "version")

    def __init__(
        self,
        report: PatchReport,
        form: Form,
        tables: tuple[Tensor, ...] = (),
        angles: tuple[Any, ...] | None = None,
    ) -> None:
        """Put it on another alias of cos than `tables[0]`, or neither would ever be freed."""
        self.report, self.form, self.tables = report, form, tables
        self.angles = angles  # `apply_rope`'s freqs, positions, scale and axes, where proven
        self.version = tables[0]._version + tables[-1]._version if angles else -1
        self.turns: dict[Any, Any] = {}  # what the first layers found, for the others

    def holds_for(self, cos: Tensor, sin: Any) -> bool:
        """Whether the angles are these tables', which nobody has edited in place."""
        return (
            self.angles is not None
            and sin is (self.tables[1] if self.form != "complex" else cos)
            and self.version == cos._version + sin._version
        )
