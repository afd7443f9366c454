"""`interpolate` and `grid_sample` in every mode and rank, against eager PyTorch."""

import pytest
import torch
from torch.nn.functional import affine_grid, grid_sample, interpolate

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
close = torch.testing.assert_close

MODES = [
    *[(mode, dims, None) for mode in ("nearest", "nearest-exact") for dims in (1, 2, 3)],
    *[
        (mode, dims, align_corners)
        for mode, dims in (("linear", 1), ("bilinear", 2), ("trilinear", 3), ("bicubic", 2))
        for align_corners in (False, True)
    ],
]
# Of a size of 3, the first two factors give 3 and 6, at which some of PyTorch's kernels ignore the factor.
TARGETS = [
    {"scale_factor": 1.25},
    {"scale_factor": 2.3},
    {"scale_factor": 0.6},
    {"scale_factor": 1.7, "recompute_scale_factor": True},
    {"size": 1},
]


@pytest.mark.parametrize("device", ["cpu", "xla"])
def test_a_factor_that_keeps_the_size_keeps_the_pixels(remote, device):
    def function(x):
        return [interpolate(x, scale_factor=1.25, mode=mode) for mode in ("nearest", "bilinear")]

    x = torch.tensor([[[[10.0, 20.0, 30.0]]]])
    close(remote(function, device=device)(x), function(x))


@pytest.mark.sampled(3)
@pytest.mark.parametrize(("mode", "dims", "align_corners"), MODES)
def test_every_mode_and_scale(remote, mode, dims, align_corners):
    def function(x):
        return [interpolate(x, mode=mode, align_corners=align_corners, **target) for target in TARGETS]

    x = torch.randn(2, 2, *(3, 7, 4)[:dims])
    close(remote(function, fullgraph=True)(x), function(x))


@pytest.mark.full
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_the_pixel_follows_the_kernel_that_pytorch_picks_for_a_size_and_layout(remote, mode):
    def function(x):
        return interpolate(x, scale_factor=(1.25, 2.3), mode=mode)

    compiled = remote(function, fullgraph=True, dynamic=True)
    for width in (3, 60, 110):
        for layout in (torch.contiguous_format, torch.channels_last):
            x = torch.randn(2, 4, 3, width).contiguous(memory_format=layout)
            close(compiled(x), function(x), check_stride=True)


@torch.inference_mode()
def test_half_precision_does_not_round_positions(remote):
    def function(x):
        return interpolate(x, 701), interpolate(x, 701, mode="linear"), interpolate(x[None], (1, 71), mode="bilinear")

    x = torch.randn(1, 1, 900).bfloat16()
    close(remote(function)(x), function(x))


def test_an_infinite_pixel_stays_infinite(remote):
    def function(x):
        return interpolate(x, 7, mode="linear")

    x = torch.tensor([[[1.0, torch.inf, 2.0]]])
    close(remote(function)(x), function(x), equal_nan=True)


def test_bytes_are_resampled_only_where_the_result_is_exact(remote):
    x = torch.randint(256, (1, 3, 5, 5), dtype=torch.uint8)
    close(remote(lambda x: interpolate(x, 7))(x), interpolate(x, 7))
    with pytest.raises(Exception, match=r"lacks linear and cubic interpolation of torch\.uint8"):
        remote(lambda x: interpolate(x, 7, mode="bilinear"))(x)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_sampling_at_ties_and_outside_an_image_with_a_nan(remote, mode, padding, align_corners):
    def function(x, grid):
        return grid_sample(x, grid, mode, padding, align_corners)

    x = torch.randn(2, 2, 6, 10)
    x[0, 0, 0, 0] = torch.nan
    grid = affine_grid(torch.eye(2, 3).expand(2, 2, 3) * 2, (2, 2, 6, 10), align_corners)
    close(remote(function)(x, grid), function(x, grid), equal_nan=True)
