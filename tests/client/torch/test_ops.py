"""Each op that the backend takes, against eager PyTorch."""

import math

import pytest
import torch
from torch.nn import functional as f

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")

torch.manual_seed(0)
X, Y = torch.randn(2, 3, 4)
UNIT, WHOLE, OTHER = torch.rand(3, 4) * 0.9 + 0.05, torch.randint(-9, 9, (3, 4)), torch.tensor([3, -2, 5, -7])
FLAGS, EDGY = X > 0, torch.tensor([0.0, -0.0, 2.5, -1.5, math.inf, -math.inf, math.nan])
IMAGE, VOLUME, INDICES = torch.randn(2, 4, 7, 6), torch.randn(1, 2, 4, 5, 4), torch.tensor([[2, 0, 1], [1, 2, 0]])
FILTERS = torch.randn(4, 2, 3, 2)


def each(names, *args):
    return [getattr(torch, name)(*args) for name in names.split()]


def written(x, indices):
    x = x.clone()
    x[1], x[:, 1:3] = 7, x[:, :2] * 2
    x[x < -1] = 0.5
    x[indices[0], indices[1]] = x[0, :3] + 1
    x.diagonal(1).neg_()
    return x, x.index_put((indices[:, 0] * 0,), x[:2], accumulate=True), x.index_put((x > 0,), x[0, 0], accumulate=True)


# fmt: off
CASES = {
    "transcendental": (lambda x, y: [
        *each("acos asin asinh atan atanh cos cosh erf exp expm1 log log10 log1p log2 reciprocal rsqrt", x),
        *each("sigmoid sin sinh sqrt tan tanh", x), torch.acosh(x + 1), *each("atan2 hypot logaddexp nextafter", x, y),
    ], UNIT, Y),
    "edges": (lambda x: [
        *each("abs ceil floor round trunc neg relu sign signbit isfinite isinf isnan nan_to_num logical_not", x),
        *each("maximum minimum copysign", x, x.flip(0)), x.copysign(-1), x.clamp(-1, 1), x.clamp(min=x.flip(0)),
        x**0.5,
    ], EDGY),
    "arithmetic": (lambda x, y: [
        *each("add sub mul div fmod remainder", x, y), torch.add(x, y, alpha=2), torch.sub(x, 3, alpha=0.5), 1 - x,
        x * 1, x**2, x**3, x**-1, 2**x, x.abs() ** y, x % 0.7, x.fmod(0.7), x // y, x.div(y, rounding_mode="trunc"),
        x.div(3, rounding_mode=None), torch.lerp(x, y, 0.3),
    ], X, Y),
    "half precision": (lambda x, y, factor: [
        x * -1e5, (x * 6e4) / 65536, x * factor, y * 1.003 - y, torch.add(x, x, alpha=6e4), x * x, x / (x + 1),
    ], torch.tensor([0, 1e-3, 0.5]).half(), torch.tensor([255.0]).bfloat16(), torch.tensor(1e5)),
    "adaptive": (lambda x, v: [
        f.adaptive_max_pool2d(x, 1), f.adaptive_max_pool2d(x[0], (3, 4)), f.adaptive_max_pool1d(x[0], 9),
        f.adaptive_max_pool3d(v, (2, 2, 3)),
    ], IMAGE, VOLUME),
    "integers": (lambda a, b: [
        a / 2, a / b, a // b, a % b, a.fmod(b), a.fmod(4), a.div(b, rounding_mode="trunc"), a * 0.5, a**2, a.exp(),
        a & b, a | b, a ^ b, a & 5, a | 5, a ^ 5, ~a, a << 2, a >> 1, a << b.abs(), a >> b.abs(), a.sign(),
        *each("bitwise_left_shift bitwise_right_shift", a, b.abs()),
        *each("bitwise_left_shift bitwise_right_shift", a, 1),
        a.to(torch.uint8) + 200, a.to(torch.int32).sum(), a.to(torch.int8) * b.to(torch.uint8), a.floor(),
    ], WHOLE, OTHER),
    "truths": (lambda m, x, a: [
        *each("eq ne lt le gt ge logical_and logical_or logical_xor", x, a), *each("eq ne lt le gt ge", a, 2.0),
        m + m.flip(0), m * m.flip(1), ~m, m.sum(), m.float(), m.cumsum(0), x.bool(), torch.where(m, x, a),
        x.masked_fill(m, -math.inf), m.any(), m.any(0), m.all(), m.all(1, keepdim=True), m.any((0, 1)), m.sign(),
    ], FLAGS, X, WHOLE),
    "promotion": (lambda x, d, a: [
        x * d, x.half() + d, x == d, a + d, a + x.bfloat16(), x.long(), torch.cat([x, a]), x.double().sum(0),
        x.sum(dtype=torch.float64), torch.full_like(a, 2.5), x.to(torch.complex64),
    ], torch.full((3, 4), 0.1), torch.tensor(0.1, dtype=torch.float64), WHOLE),
    "activations": (lambda x: [
        f.gelu(x), f.gelu(x, approximate="tanh"), f.silu(x), f.leaky_relu(x, 0.2), f.elu(x), f.selu(x), f.relu6(x * 9),
        f.hardtanh(x), f.hardswish(x), f.softplus(x), f.mish(x), f.glu(x), x.softmax(0), x.log_softmax(-1),
        f.logsigmoid(x), f.dropout(x, training=False), x[0, 0].softmax(0),
    ], X),
    "making": (lambda x: [
        torch.arange(4) + x, torch.arange(1, 2, 0.25) * x, torch.zeros(3, 4) + x, torch.ones_like(x), torch.eye(3),
        torch.tensor([1.0, 2, 3, 4]) * x, torch.linspace(0, 1, 4) + x, x.new_full((2,), 3), torch.empty(2).fill_(1),
        torch.empty_like(x).copy_(x[0]), x.new_empty_strided((2, 2), (1, 2)).zero_(), x.tril(), x.triu(1),
    ], X),
    "views": (lambda x: [view + 1 for view in (
        x.view(2, -1), x.permute(3, 0, 2, 1), x.transpose(1, 2).reshape(2, 7, -1), x[:, 1], x[..., -1], x[0, 0, 0, 0],
        x[:, ::2, 1:-1, -4:], x[:, :1].expand(3, -1, 5, -1, -1), x[:1, None].squeeze(), x.squeeze(1), x.flip(1, 3),
        x.diagonal(1, 3, 1), *x.split([1, 3], 1), *x.chunk(3, -1), *x.unbind(0), x.unfold(2, 3, 2), x.detach(),
        x.as_strided((2, 3), (5, 2), 1), x[:, :0], x.contiguous(memory_format=torch.channels_last),
    )], IMAGE),
    "joining": (lambda x, y: [
        torch.cat([x, torch.empty(0), y], -1), torch.stack([x, y], 1), x.repeat(2, 1, 3), x.roll(1),
        x.roll((1, -2), (0, 1)),
        f.pad(x, (1, 2, 0, 1), value=3.5), f.pad(x, (-1, 2)), f.pad(x, (0, -1, -1, 0)),
        f.pad(x[None], (2, 1), "reflect"),
        f.pad(x[None], (2, 1), "replicate"), x.repeat_interleave(2, 0), x.diff(),
        x.sum().unfold(0, 1, 1), x.sum().unfold(-1, 0, 1),
    ], X, Y),
    "indexing": (lambda x, indices: [
        x[indices], x[:, indices], x[indices, indices + 1], x.index_select(1, indices[0]), x.gather(1, indices),
        x.gather(0, indices), f.embedding(indices, x), x.scatter(1, indices, x * 2), x.scatter(1, indices, 9),
        x.scatter_add(0, indices, x), f.one_hot(indices, 4), x.index_add(0, indices[0], x), x[-1 - indices],
    ], X, INDICES),
    "writing": (written, X, INDICES),
    "reductions": (lambda x: [
        *each("sum mean prod amax amin max min argmax argmin var std", x),
        *each("sum mean prod argmax argmin var", x, 1),
        x.sum((0, 1), keepdim=True), x.amax(0), *x.max(0), *x.min(-1, keepdim=True), x.var(0, correction=0),
        *torch.var_mean(x, 1), x.norm(), x.norm(1, dim=0), x.logsumexp(1), f.normalize(x), x[0, 0].sum(0),
        *torch.std_mean(x, 0), *x[0, 0].topk(1),
    ], X),
    "scans and sorting": (lambda x, a: [
        *a.cummin(1), *x.cummax(0), x.cumsum(1), x.cumprod(0), x.logcumsumexp(1), a.int().cumsum(0), *x.sort(0),
        *a.sort(descending=True, stable=True), *x.topk(2), *x.topk(1, 0, largest=False), x.argsort(),
    ], X, WHOLE),
    "products": (lambda x, y, i: [
        x @ y.T, i @ i.mT, x @ y[0], x[0] @ y[0], f.linear(x, y, y[:, 0]), torch.addmm(x[0], x.T, y, beta=2, alpha=3),
        torch.addmm(x[0] / 0, x.T, y, beta=0), torch.einsum("bchw,ic->bihw", i, x),
        f.scaled_dot_product_attention(i, i, i, is_causal=True), f.scaled_dot_product_attention(i, i, i, i @ i.mT > 3),
    ], X, Y, IMAGE),
    "convolution": (lambda x, w, v: [
        f.conv2d(x, w, w[:, 0, 0, 0], (2, 1), 1, 1, 2), f.conv2d(x[0, :2], w, dilation=2),
        f.conv1d(x[:, :2, 0], w[..., 0]),
        f.conv3d(v, w[..., None]), f.conv_transpose2d(x, w, w[0, :, 0, 0], (2, 3), (1, 2), (1, 2)),
        f.conv_transpose2d(x, w, None, 2, 0, 1, 2, 2), f.conv_transpose1d(x[:, :, 0], w[..., 0], padding=3),
    ], IMAGE, FILTERS, VOLUME),
    "pooling": (lambda x, v: [
        f.max_pool2d(x, 3, 2, 1), f.max_pool2d(x[0], 2, ceil_mode=True), f.max_pool1d(x[0], 2), f.max_pool3d(v, 2),
        f.avg_pool2d(x, 3, 2, 1, True, False), f.avg_pool3d(v, 2), f.avg_pool1d(x[0], 3), f.adaptive_avg_pool2d(x, 1),
        f.adaptive_avg_pool2d(x, (3, 4)), f.adaptive_avg_pool2d(x, (7, 2)),
    ], IMAGE, VOLUME),
    "resampling": (lambda x: [
        f.interpolate(x, scale_factor=2), f.interpolate(x, (9, 4), mode="bilinear"), f.pixel_shuffle(x, 2),
        f.grid_sample(x, x[:, :3, :, :2].tanh(), align_corners=False), f.unfold(x, 2),
    ], IMAGE),
    "normalization": (lambda x, w: [
        f.layer_norm(x, (7, 6)), f.layer_norm(x.movedim(1, -1), (4,), w[0], w[1]), f.group_norm(x, 2, w[0], w[1]),
        f.batch_norm(x, w[0], w[1].abs(), w[2], w[0]), f.batch_norm(x, w[0], w[1].abs()), f.rms_norm(x, (6,)),
        f.batch_norm(x, None, None, training=True), f.instance_norm(x),
        *torch.native_layer_norm(x, (6,), None, None, 0.1),
    ], IMAGE, X),
}
# fmt: on


def check(url, device, name):
    function, *inputs = CASES[name]
    compiled = torch.compile(function, backend="tensord", fullgraph=True, options={"url": url, "device": device})
    for number, (got, expected) in enumerate(zip(compiled(*inputs), function(*inputs), strict=True)):
        torch.testing.assert_close(got, expected, equal_nan=True, msg=lambda text, at=number: f"result {at}: {text}")


@pytest.mark.sampled(12)
@pytest.mark.parametrize("name", CASES)
def test_on_cpu(url, name):
    check(url, "cpu", name)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", CASES)
def test_on_xla(url, name):
    check(url, "xla", name)
