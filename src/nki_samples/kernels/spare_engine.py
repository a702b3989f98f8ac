"""Where to put arithmetic that the Vector Engine has no time for."""

import nki.isa as nisa


def spare_engine() -> nisa.engine:
    """For `tensor_tensor` on two SBUF tiles. On trn1, GpSimd would only take its port to SBUF from Vector."""
    return nisa.engine.vector if nisa.get_nc_version() == nisa.nc_version.gen2 else nisa.engine.gpsimd
