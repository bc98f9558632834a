"""Vector kernels for quantised weights on a CPU. They are Python, which Numba compiles for the CPU that runs them.

From the bottom up: `instruction_sets` has each CPU's inner steps, `vectors` the primitives that kernels are written in,
`compiler` compiles and caches a kernel, `threads` runs a list of kernels, and `launch` makes such a list from calls on
torch tensors. The other modules are the kernels, each with the function that launches it.

A row's result never depends on the other rows of its batch, on the tiling or on the count of threads.
"""
