"""Which generator writes the descriptors of a DMA."""

import nki.isa as nisa


def hardware_dge() -> nisa.dge_mode:
    """For a DMA that does not cast: from trn2 on, it then starts sooner and does not queue for GpSimd."""
    return nisa.dge_mode.unknown if nisa.get_nc_version() == nisa.nc_version.gen2 else nisa.dge_mode.hwdge
