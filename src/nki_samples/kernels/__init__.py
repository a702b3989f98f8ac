"""The kernels. They import only `nki`, the standard library and one another, so they can be copied out as they are.

Only the names in a subpackage's `__all__` are public; the helpers beside them may change in any release.
"""
