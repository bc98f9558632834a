"""Everything that imports vLLM, but for `release`, which says whether that can be done. No part of vLLM is patched."""
