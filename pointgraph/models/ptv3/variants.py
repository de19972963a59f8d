"""How the members of the family differ."""

from typing import NamedTuple


class Variant(NamedTuple):
    """What a member computes, and the sizes of its main released model. The defaults are those of `"ptv3"`."""

    has_conv_stem: bool = True
    """A 5 x 5 x 5 convolution comes first, and batch norms lie between stages. Otherwise a linear and layer norms."""
    convolves_branch: bool = False
    """After a stage's first block, a convolution reads only the previous block's MLP branch."""
    convolves_skip: bool = True
    """A decoder stage's first convolution reads only the skip connection."""
    spare_cells: int = 1
    """How far past a cloud's highest cell the curves' cube must reach."""
    inherits_cube: bool = True
    """Coarser levels keep the first one's cube. Otherwise each has its own."""
    rope_base: float | None = None
    rotates_by_cells: bool = False
    weight_deviation: float | None = None
    """Weights start from a normal distribution this wide, and biases from zero. Otherwise as torch starts them."""

    voxel_size: float = 0.02
    channels: tuple[int, ...] = (32, 64, 128, 256, 512)
    depths: tuple[int, ...] = (2, 2, 2, 6, 2)
    blocks: tuple[str, ...] = ("both",) * 5
    head_size: int = 16
    decoder_channels: tuple[int, ...] = (64, 64, 128, 256)
    decoder_depth: int = 2


_SONATA = Variant(
    has_conv_stem=False,
    convolves_skip=False,
    inherits_cube=False,
    weight_deviation=0.02,
    channels=(48, 96, 192, 384, 512),
    depths=(3, 3, 3, 12, 3),
    decoder_channels=(),
)
VARIANTS = {
    "ptv3-1.5.1": Variant(convolves_branch=True, spare_cells=0),
    "ptv3": Variant(),
    "sonata": _SONATA,
    "utonia": _SONATA._replace(rope_base=10.0, voxel_size=0.01, channels=(54, 108, 216, 432, 576), head_size=18),
    "litept": Variant(
        convolves_skip=False,
        inherits_cube=False,
        rope_base=100.0,
        rotates_by_cells=True,
        channels=(36, 72, 144, 252, 504),
        blocks=("conv", "conv", "conv", "attention", "attention"),
        head_size=18,
        decoder_channels=(72, 72, 144, 252),
        decoder_depth=0,
    ),
}


def find_variant(name: str) -> Variant:
    """The variant called `name`."""
    if not isinstance(name, str) or name not in VARIANTS:
        raise ValueError(
            f"`variant` must be one of {tuple(VARIANTS)}, got {name!r}; the authors' PTv3 weights are 'ptv3-1.5.1', "
            "and Concerto is 'sonata'"
        )
    return VARIANTS[name]
