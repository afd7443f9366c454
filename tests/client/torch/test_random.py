"""The random ops follow their laws, which come from SciPy, and draw on the service."""

import numpy as np
import pytest
import scipy.stats as stats
import torch
from torch import distributions
from torch.nn import functional

import tensord as td
import tensord.torch

COUNT = 20_000
UNLIKELY = 1e-5  # the p-value below which a law is rejected


def column(device, value=0.0, dtype=torch.float32):
    return torch.full((COUNT,), value, dtype=dtype, device=device)


def gamma(alpha):
    return lambda x: torch._standard_gamma(x.double() + alpha), stats.gamma(alpha)


def poisson(rate):
    return lambda x: torch.poisson(x + rate), stats.poisson(rate)


def binomial(count, p):
    return lambda x: torch.binomial(x + count, x + p), stats.binom(count, p)


def categories(*weights):
    return stats.rv_discrete(values=(range(len(weights)), np.divide(weights, sum(weights))))


def rows(x, *weights):
    return x[:, None] + torch.tensor(weights).to(x)


# Each function takes a vector of zeros.
LAWS = {
    "rand": (lambda x: torch.rand(COUNT, device=x.device), stats.uniform()),
    "rand_like float64": (lambda x: torch.rand_like(x, dtype=torch.float64), stats.uniform()),
    "uniform_": (lambda x: x.uniform_(-2, 3), stats.uniform(-2, 5)),
    "complex rand": (lambda x: torch.rand_like(x, dtype=torch.complex64).imag, stats.uniform()),
    "randn": (lambda x: torch.randn(COUNT, device=x.device), stats.norm()),
    "complex randn": (lambda x: torch.randn_like(x, dtype=torch.complex64).real, stats.norm(0, 0.5**0.5)),
    "normal_": (lambda x: x.normal_(2, 3), stats.norm(2, 3)),
    "normal of tensors": (lambda x: torch.normal(x + 1, x[:1] + 2), stats.norm(1, 2)),
    "normal of a mean": (lambda x: torch.normal(x + 1, 2.0), stats.norm(1, 2)),
    "normal of a std": (lambda x: torch.normal(1.0, x + 2), stats.norm(1, 2)),
    "normal of a size": (lambda x: torch.normal(1.0, 2.0, (COUNT,), device=x.device), stats.norm(1, 2)),
    "trunc_normal_": (lambda x: torch.nn.init.trunc_normal_(x), stats.truncnorm(-2, 2)),
    "exponential_": (lambda x: x.exponential_(4), stats.expon(scale=0.25)),
    "cauchy_": (lambda x: x.cauchy_(1, 2), stats.cauchy(1, 2)),
    "log_normal_": (lambda x: x.log_normal_(), stats.lognorm(2, scale=np.e)),
    "geometric_": (lambda x: x.geometric_(0.3), stats.geom(0.3)),
    "randint": (lambda x: torch.randint(-3, 9, (COUNT,), device=x.device), stats.randint(-3, 9)),
    "randint_like": (lambda x: torch.randint_like(x, 7), stats.randint(0, 7)),
    "random_ of int8": (lambda x: x.char().random_(), stats.randint(0, 128)),
    "random_ of bool": (lambda x: x.bool().random_(), stats.randint(0, 2)),
    "random_ of bfloat16": (lambda x: x.bfloat16().random_(), stats.randint(0, 257)),
    "random_ of int64": (lambda x: x.long().random_(), stats.uniform(0, 2.0**63)),
    "random_ of 64 bits": (lambda x: x.long().random_(-(2**63), None), stats.uniform(-(2.0**63), 2.0**64)),
    "randperm": (lambda x: torch.randperm(10 * COUNT, device=x.device)[:COUNT], stats.uniform(0, 10 * COUNT)),
    "bernoulli": (lambda x: torch.bernoulli(x + 0.2), stats.bernoulli(0.2)),
    "bernoulli_": (lambda x: x.bernoulli_(), stats.bernoulli(0.5)),
    "bernoulli_ of a tensor": (lambda x: x.long().bernoulli_(x[:1] + 0.9), stats.bernoulli(0.9)),
    "dropout": (lambda x: functional.dropout(x + 0.75, 0.25), stats.bernoulli(0.75)),
    "rrelu": (lambda x: -functional.rrelu(x - 1, 0.1, 0.4, training=True), stats.uniform(0.1, 0.3)),
    "multinomial": (lambda x: rows(x, 1, 0, 2, 5).multinomial(1)[:, 0], categories(1, 0, 2, 5)),
    "multinomial of a vector": (lambda x: rows(x, 0, 3, 1, 0)[0].multinomial(COUNT, True), categories(0, 3, 1, 0)),
    "with replacement": (lambda x: rows(x, 4, 1, 0, 2, 3).multinomial(2, True)[:, 1], categories(4, 1, 0, 2, 3)),
    "second without replacement": (lambda x: rows(x, 1, 1, 0, 2).multinomial(2)[:, 1], categories(1, 1, 0, 1)),
    "beta": (lambda x: distributions.Beta(x + 0.5, x + 3).sample(), stats.beta(0.5, 3)),
    "dirichlet": (lambda x: torch._sample_dirichlet(rows(x, 2, 0.3, 4))[:, 0], stats.beta(2, 4.3)),
    **{f"gamma {alpha}": gamma(alpha) for alpha in (0.05, 1, 2.5, 1e6)},
    **{f"poisson {rate}": poisson(rate) for rate in (0.1, 9.9, 10, 300)},
    **{f"binomial {n} {p}": binomial(n, p) for n, p in [(3, 0.5), (19, 0.5), (20, 0.5), (1000, 0.9), (10**6, 1e-6)]},
}  # fmt: skip


def assert_follows(x, law):
    x = x.cpu().double().numpy()
    assert stats.spearmanr(x[1:], x[:-1]).pvalue > UNLIKELY, "neighbours are correlated"
    if hasattr(law, "pmf"):  # Spreading each value over its step of the distribution function makes it uniform.
        assert (law.pmf(x) > 0).all()
        levels = law.cdf(x) - np.random.default_rng(0).random(x.size) * law.pmf(x)
    else:
        levels = law.cdf(x)
    assert stats.kstest(levels, "uniform").pvalue > UNLIKELY


@pytest.mark.parametrize("name", LAWS)
def test_an_op_follows_its_law(name, tensord_device):
    function, law = LAWS[name]
    assert_follows(function(column(tensord_device)), law)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", LAWS)
def test_a_seed_gives_the_same_values_on_xla(name, url):
    results = []
    for device in (tensord.torch.device(url), tensord.torch.device(url, "xla")):
        torch.manual_seed(1)
        results.append(LAWS[name][0](column(device)).cpu())
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_each_call_draws_new_values_and_a_seed_repeats_them(tensord_device):
    def two_draws():
        torch.manual_seed(3)
        return [torch.rand(50, device=tensord_device).tolist() for _ in range(2)]

    first, second = two_draws()
    assert first != second
    assert two_draws() == [first, second]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_rounding_does_not_reach_the_excluded_end(dtype, tensord_device):
    assert column(tensord_device, dtype=dtype).uniform_(1, 2).max() < 2
    assert torch.rand(COUNT, dtype=dtype, device=tensord_device).max() < 1
    assert torch.randint(4096, (COUNT,), dtype=dtype, device=tensord_device).max() < 4096


def test_certain_outcomes_are_certain(tensord_device):
    zeros = column(tensord_device)
    assert not zeros.bernoulli().any()
    assert (zeros + 1).bernoulli().all()
    assert not torch.poisson(zeros).any()
    assert not torch.binomial(zeros + 50, zeros).any()
    assert (torch.binomial(zeros + 50, zeros + 1) == 50).all()
    assert torch.randperm(100, device=tensord_device).sort().values.tolist() == list(range(100))


@pytest.mark.parametrize("function", [functional.dropout, lambda x: functional.rrelu(x, training=True)])
def test_the_gradient_uses_the_noise_of_the_forward_pass(function, tensord_device):
    x = torch.randn(100).to(tensord_device).requires_grad_()
    y = function(x)
    y.sum().backward()
    torch.testing.assert_close(x.grad.cpu(), (y / x).detach().cpu())


def test_sampling_a_token_reads_nothing(tensord_device, sent):
    token = torch.rand(2, 50, device=tensord_device).softmax(-1).multinomial(1)
    assert not sent
    assert token.cpu().shape == (2, 1)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: (x - 0.5).multinomial(1), "a probability is -0.5"),
        (lambda x: (x / x).multinomial(1), "a probability is nan"),
        (lambda x: x.multinomial(1), "all 0"),
        (lambda x: (x + 1).multinomial(4), "num_samples is 4"),
        (lambda x: (x + 2).bernoulli(), "a probability is 2.0"),
        (lambda x: torch.poisson(x - 1), "a rate is -1.0"),
        (lambda x: torch.normal(x, x - 1), "std holds -1.0"),
        (lambda x: x.byte().random_(0, 300), "the range is 0 to 300"),
        (lambda x: x.random_(3, 3), "the range is 3 to 3"),
    ],
)
def test_a_parameter_out_of_range_is_an_error(function, message, tensord_device):
    with pytest.raises(td.InvalidArgumentError, match=message):
        function(torch.zeros(3, device=tensord_device)).cpu()


@pytest.mark.parametrize("alpha", [0.05, 0.7, 3, 40, 1e5])
def test_the_derivative_of_a_draw_keeps_its_quantile(alpha, tensord_device):
    levels, step = np.array([0.001, 0.1, 0.5, 0.9, 0.999]), alpha * 1e-5

    def on_device(values):
        return torch.from_numpy(np.broadcast_to(values, levels.shape).astype(float)).to(tensord_device)

    def slope(law):
        return (law(alpha + step).ppf(levels) - law(alpha - step).ppf(levels)) / (2 * step)

    found = torch._standard_gamma_grad(on_device(alpha), on_device(stats.gamma(alpha).ppf(levels)))
    np.testing.assert_allclose(found.cpu(), slope(stats.gamma), rtol=1e-4)
    for beta in (0.6, 5, 2000):
        x = stats.beta(alpha, beta).ppf(levels)
        found = torch._dirichlet_grad(on_device(x), on_device(alpha), on_device(alpha + beta))
        expected = slope(lambda alpha, beta=beta: stats.beta(alpha, beta))
        np.testing.assert_allclose(found.cpu().numpy() * (1 - x), expected, rtol=1e-3, atol=1e-15)


def test_a_compiled_graph_draws_new_values_at_each_call(remote):
    compiled = remote(lambda x: (functional.dropout(x + 0.5), torch.randn_like(x), x.clone().exponential_()))
    first, second = compiled(torch.zeros(COUNT)), compiled(torch.zeros(COUNT))
    for x, y, law in zip(first, second, (stats.bernoulli(0.5), stats.norm(), stats.expon()), strict=True):
        assert not torch.equal(x, y)
        assert_follows(y, law)


def test_the_state_of_the_cpu_generator_resumes_the_devices_numbers(tensord_device):
    state = torch.get_rng_state()
    first = torch.rand(5, device=tensord_device).tolist()
    assert torch.rand(5, device=tensord_device).tolist() != first
    torch.set_rng_state(state)
    assert torch.rand(5, device=tensord_device).tolist() == first
