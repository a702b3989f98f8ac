"""A user's package of kernels, which reaches `nki` in each of the ways that Python allows."""
