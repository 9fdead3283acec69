"""From a checked call to a running kernel. Only `runtime` and what imports it need Triton."""
