"""A hook that pickles of patched image towers may hold."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from rope_triton.patching.probing import Form
from rope_triton.patching.report import PatchReport
from rope_triton.patching.tag import ATTRIBUTE, Tag

_REPORT = PatchReport()


@dataclass(eq=False)
class Retagger:
    """Tags the tables that the tower has reordered, so that the kernel reads them."""

    form: Form

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        cos = (kwargs.get("position_embeddings") or [None])[0]
        if isinstance(cos, Tensor) and not hasattr(cos, ATTRIBUTE):
            setattr(cos, ATTRIBUTE, Tag(_REPORT, self.form))
