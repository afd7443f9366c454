"""The layers of `torch.nn` on the device, in the cases that PyTorch's OpInfos leave out, against eager PyTorch."""

import copy
import itertools
import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import rnn
from torch.utils._pytree import tree_leaves, tree_map_only

import tensord as td

each = pytest.mark.parametrize


def observe(function, operands, device):
    """Return the results, the gradients of the operands and of any parameters, and the buffers afterwards."""
    is_module = isinstance(function, nn.Module)
    function = copy.deepcopy(function).to(device) if is_module else function
    operands = tree_map_only(
        torch.Tensor, lambda x: x.to(device, copy=True).requires_grad_(x.is_floating_point()), operands
    )
    results = [y for y in tree_leaves(function(*operands)) if torch.is_tensor(y)]

    outputs = [y for y in results if y.requires_grad]
    leaves = [*tree_leaves(operands), *(function.parameters() if is_module else ())]
    leaves = [x for x in leaves if torch.is_tensor(x) and x.requires_grad]
    weights = [torch.arange(y.numel()).cos().reshape(y.shape).to(y) for y in outputs]
    grads = torch.autograd.grad(outputs, leaves, weights, materialize_grads=True) if outputs else ()
    return results, grads, list(function.buffers()) if is_module else []


def check(device, function, *operands, tolerance=1e-4):
    found, expected = (observe(function, operands, where) for where in (device, "cpu"))
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, equal_nan=True, check_device=False)
    return found[0], expected[0]


def hidden_from(*lengths):
    return torch.arange(5) >= torch.tensor(lengths)[:, None]


IMAGE_LAYERS = {
    "convolution": lambda: nn.Conv2d(4, 6, 3, padding=1),
    "strided convolution": lambda: nn.Conv2d(4, 6, (3, 2), stride=(2, 3), groups=2),
    "wide padding": lambda: nn.Conv2d(4, 2, 1, padding=2),
    "transposed convolution": lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, output_padding=1, groups=2),
    "output padding beyond the stride": lambda: nn.ConvTranspose2d(4, 2, 2, (1, 2), output_padding=2, dilation=3),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 2, 3)),
    "weight norm of the last dim": lambda: nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 2, 3), dim=3),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Conv2d(4, 2, 3)),
    "batch norm": lambda: nn.BatchNorm2d(4),
    "cumulative batch norm": lambda: nn.BatchNorm2d(4, momentum=None, affine=False),
    "frozen batch norm": lambda: nn.BatchNorm2d(4).eval(),
    "batch norm without statistics": lambda: nn.BatchNorm2d(4, track_running_stats=False).eval(),
    "instance norm": lambda: nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
    "group norm": lambda: nn.GroupNorm(2, 4),
    "layer norm": lambda: nn.LayerNorm(6),
    "rms norm": lambda: nn.RMSNorm((7, 6)),
    "max pool": lambda: nn.MaxPool2d(3, 2, 1, return_indices=True),
    "average pool": lambda: nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False),
    "divisor": lambda: nn.AvgPool2d(2, ceil_mode=True, divisor_override=3),
    "adaptive average pool": lambda: nn.AdaptiveAvgPool2d((3, 2)),
    "global average pool": lambda: nn.AdaptiveAvgPool2d(1),
    "adaptive max pool": lambda: nn.AdaptiveMaxPool2d((9, 3), return_indices=True),
    "nearest": lambda: nn.Upsample(scale_factor=1.7),
    "bilinear": lambda: nn.Upsample(scale_factor=2, mode="bilinear"),
    "bicubic": lambda: nn.Upsample((7, 4), mode="bicubic"),
    "antialias": lambda: partial(functional.interpolate, size=(3, 4), mode="bicubic", antialias=True),
    "grid sample": lambda: lambda x: functional.grid_sample(x, x[..., :2].tanh(), align_corners=False),
    "replication": lambda: nn.ReplicationPad2d((2, -1, 0, 3)),
    "reflection": lambda: nn.ReflectionPad2d((2, -1, 0, 3)),
    "pixel shuffle": lambda: nn.PixelShuffle(2),
    "softmax": lambda: nn.Softmax(1),
}


@pytest.mark.sampled(10)
@each("layout", [torch.contiguous_format, torch.channels_last], ids=["contiguous", "channels last"])
@each("name", IMAGE_LAYERS)
def test_an_image_layer_gives_eagers_values_gradients_and_strides(tensord_device, name, layout):
    found, expected = check(tensord_device, IMAGE_LAYERS[name](), torch.randn(2, 4, 7, 6).to(memory_format=layout))
    assert [x.stride() for x in found] == [x.stride() for x in expected]


@pytest.mark.sampled(2)
@each("name", ["convolution", "strided convolution", "batch norm", "group norm", "layer norm", "rms norm", "max pool"])
def test_a_gradient_penalty_can_be_differentiated(tensord_device, name):
    class Penalized(nn.Sequential):
        def forward(self, x):
            return torch.autograd.grad(tree_leaves(self[0](x))[0].sin().sum(), x, create_graph=True)

    check(tensord_device, Penalized(IMAGE_LAYERS[name]()), torch.randn(2, 4, 7, 6), tolerance=1e-3)


@each("pool", [nn.MaxPool2d(3, 2, 1, return_indices=True), nn.AdaptiveMaxPool2d((3, 4), return_indices=True)], ids=str)
def test_max_pooling_selects_eagers_index_among_ties_infinities_and_nans(tensord_device, pool):
    x = torch.tensor([0, 1, 1, -math.inf, -math.inf, math.nan])[torch.randint(6, (3, 4, 7, 6))]
    x[0], x[1] = -math.inf, x[1].nan_to_num(0)
    check(tensord_device, pool, x)


@pytest.mark.sampled(2)
@each("mode", ["bilinear", "bicubic", "lanczos", "nearest", "nearest-exact"])
@each("size", [{"size": (9, 3)}, {"size": (1, 20)}, {"scale_factor": (0.37, 1.05)}, {"scale_factor": 2.3}], ids=str)
def test_resizing_and_its_gradient_use_eagers_pixels(tensord_device, mode, size):
    options = {"bilinear": (False, True), "bicubic": (False, True), "lanczos": (True,)}.get(mode, ())
    corners = (False,) if mode == "lanczos" else (False, True)
    for antialias, align_corners in [*itertools.product(options, corners)] or [(False, None)]:
        resize = partial(functional.interpolate, mode=mode, antialias=antialias, align_corners=align_corners, **size)
        check(tensord_device, resize, torch.randn(1, 2, 9, 11))


@pytest.mark.sampled(3)
@each("is_packed", [False, True])
@each("kind", [nn.LSTM, partial(nn.LSTM, proj_size=2, bias=False), nn.GRU, partial(nn.GRU, bias=False), nn.RNN])
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_a_recurrent_layer_gives_eagers_states_and_gradients(tensord_device, kind, is_packed):
    class Packed(nn.Sequential):
        def forward(self, x):
            y, state = self[0](rnn.pack_padded_sequence(x, [2, 4, 1], enforce_sorted=False))
            return rnn.pad_packed_sequence(y), state

    layer = kind(5, 4, num_layers=2, bidirectional=True)
    check(tensord_device, Packed(layer) if is_packed else layer, torch.randn(4, 3, 5))


@each("settings", [{"is_causal": True}, {"enable_gqa": True, "scale": 0.3}, {}], ids=str)
def test_attention_is_one_step_in_each_direction(tensord_device, sent, settings):
    mask = None if "is_causal" in settings else ~hidden_from(3, 0)[:, None, None]
    query, key, value = (
        torch.randn(2, 5, heads, 8).transpose(1, 2) for heads in (4, *[2 if "scale" in settings else 4] * 2)
    )
    check(tensord_device, partial(functional.scaled_dot_product_attention, **settings), query, key, value, mask)

    ops = [op for request in sent for op in request.ops]
    assert (ops.count("attention"), ops.count("attention_backward"), ops.count("matmul")) == (1, 1, 0)


def test_attention_with_a_learned_bias_gives_its_gradient(tensord_device):
    check(tensord_device, functional.scaled_dot_product_attention, *torch.randn(3, 2, 2, 5, 4), torch.randn(2, 1, 5, 5))


def test_attention_drops_weights_and_scales_the_others(tensord_device):
    zeros, identity = torch.zeros(1, 1, 32, 32, device=tensord_device), torch.eye(32, device=tensord_device)
    weights = functional.scaled_dot_product_attention(zeros, zeros, identity[None, None], dropout_p=0.5).cpu()
    assert weights.unique().tolist() == [0, 2 / 32]
    assert weights.mean().item() == pytest.approx(1 / 32, rel=0.15)


@pytest.mark.sampled(2)
@each("masks", [(None, True, None), (hidden_from(5, 2), False, None), (None, True, hidden_from(1, 2, 3, 4, 5), False)])
@torch.no_grad()
def test_multi_head_attention_in_inference(tensord_device, masks):
    class SelfAttention(nn.Sequential):
        def forward(self, x, *masks):
            return self[0](x, x, x, *masks)

    check(
        tensord_device,
        SelfAttention(nn.MultiheadAttention(8, 2, batch_first=True)).eval(),
        torch.randn(2, 5, 8),
        *masks,
    )


@pytest.mark.sampled(2)
@each("masks", [(), (None, hidden_from(4, 2)), (None, hidden_from(4, 2).flip(1)), (hidden_from(1, 2, 3, 4, 5),)])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@torch.no_grad()
def test_a_transformer_encoder_in_inference(tensord_device, masks):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2, nn.LayerNorm(8))
    check(tensord_device, encoder.eval(), torch.randn(2, 5, 8), *masks)


@each("reduction", ["none", "mean"])
def test_cross_entropy_leaves_out_ignored_targets_even_if_their_scores_are_infinite(tensord_device, reduction):
    scores, targets = torch.randn(3, 4), torch.tensor([2, -100, 1])
    scores[1, 0] = -math.inf
    check(tensord_device, nn.CrossEntropyLoss(torch.rand(4), reduction=reduction), scores, targets)


@each("labels", [[2, -1, 1, 3], [[3, 3, -1, 0], [-1, 0, 0, 0], [1, 2, 3, 0]]], ids=["one row", "a batch"])
def test_a_multilabel_margin_loss_counts_only_the_labels_before_the_first_negative_one(tensord_device, remote, labels):
    loss, labels = nn.MultiLabelMarginLoss(reduction="none"), torch.tensor(labels)
    scores = torch.randn(labels.shape)
    check(tensord_device, loss, scores, labels)
    torch.testing.assert_close(remote(loss, fullgraph=True)(scores, labels), loss(scores, labels))


@each("target", [-1, 4])
def test_a_class_that_is_out_of_range_is_an_error(tensord_device, target):
    scores, targets = torch.randn(2, 4, device=tensord_device), torch.tensor([0, target], device=tensord_device)
    with pytest.raises(td.OutOfRangeError, match=f"index {target} is out of range for size 4"):
        functional.cross_entropy(scores, targets).item()


def test_a_probability_above_one_is_an_error(tensord_device):
    probabilities = torch.tensor([0.5, 1.5], device=tensord_device)
    with pytest.raises(td.InvalidArgumentError, match="input should be between 0 and 1"):
        functional.binary_cross_entropy(probabilities, torch.ones_like(probabilities)).item()


@pytest.mark.sampled(1)
@each("zero_infinity", [False, True])
@each("targets", [[1, 1, 2, 3, 3, 3], [[1, 1, 2], [9, 9, 9], [3, 3, 3], [9, 9, 9]]], ids=["joined", "padded"])
def test_ctc_loss_takes_repeated_empty_and_impossible_targets(tensord_device, targets, zero_infinity):
    def loss(scores, targets):
        lengths = [6, 4, 4, 0], [3, 0, 3, 0]
        return functional.ctc_loss(scores.log_softmax(2), targets, *lengths, 0, "none", zero_infinity)

    check(tensord_device, loss, torch.randn(6, 4, 4), torch.tensor(targets))


def test_a_convolution_of_integers_wraps_around_and_is_never_rounded(tensord_device):
    check(tensord_device, functional.conv1d, *torch.randint(-100, 100, (2, 2, 3, 4), dtype=torch.int8))
    large = torch.full((1, 1, 1), 2**30 + 1, device=tensord_device)
    with pytest.raises(td.InvalidArgumentError, match="exact only while"):
        functional.conv1d(large, large).item()


@pytest.mark.full
@each("name", ["transposed convolution", "batch norm", "max pool", "adaptive average pool", "antialias", "grid sample"])
def test_torch_compile_trains_the_same_layers_with_dynamic_shapes(remote, name):
    layer, x = IMAGE_LAYERS[name](), torch.randn(2, 4, 7, 6)
    expected = observe(layer, (x,), "cpu")
    found = observe(remote(layer, fullgraph=True, dynamic=True), (x,), "cpu")
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
