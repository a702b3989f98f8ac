"""Short kernels that teach one idea each. docs/tutorials reads them in order, with their modelled timelines.

They are for reading, and may change in any release. The kernels to build on are in `nki_samples.kernels`.
"""
