"""Put the kernel into a transformers or diffusers model, without code for any one model.

An attention layer norms q and k with two modules, and rotates them with an apply function.
`rewriting` gives the layer's method a second body, in which a patched layer sends those calls to
its `Prep`. That defers each one that a probe has proven, and `launching` runs them together.

The kernel can read the model's cos and sin tables, but it does better with the positions. So
`tagging` hooks the rotary module to attach those to its cos table, and `dispatcher` wraps the
apply function itself, for callers that were not rewritten.
"""

from rope_triton.patching.model import patch, report_of, unpatch
from rope_triton.patching.report import PatchReport

__all__ = ["PatchReport", "patch", "report_of", "unpatch"]
