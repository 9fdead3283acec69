"""The public functions, on the kernels wherever those can run."""

from rope_triton._launch import backend
from rope_triton._routing.router import route
from rope_triton.api import Functions

_functions = Functions(route)
apply_rope = _functions.apply_rope
apply_rope_ = _functions.apply_rope_
apply_rope_qkv = _functions.apply_rope_qkv
apply_rope_and_cache_ = _functions.apply_rope_and_cache_
shift_cached_keys_ = _functions.shift_cached_keys_
uses_kernel = backend.uses_kernel  # whether they do on a device
