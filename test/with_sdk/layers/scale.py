import nki

from . import tiles
from .tiles import Config


@nki.jit
def scale(x, config=None):
    config = Config() if config is None else config
    assert isinstance(config, tiles.Config) and config.width in (2, 4)
    tile = config.load(x)
    config.apply(tile)
    return tiles.store(tile, config)
