"""scikit-learn, SciPy and einops, unchanged, on tensors that live on the service. NumPy's results are the reference."""

import einops.array_api as einops
import numpy as np
import pytest
import sklearn
from scipy import cluster, fft, signal, spatial, special, stats
from sklearn import metrics
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression, Ridge, RidgeCV
from sklearn.mixture import GaussianMixture
from sklearn.model_selection import cross_val_predict, train_test_split
from sklearn.naive_bayes import GaussianNB
from sklearn.preprocessing import (
    Binarizer,
    KernelCenterer,
    LabelEncoder,
    MaxAbsScaler,
    MinMaxScaler,
    Normalizer,
    PolynomialFeatures,
    StandardScaler,
)

import tensord as td

_MIXTURE = {"reg_covar": 0.5, "init_params": "random", "random_state": 0}
CALLS = {
    "PCA, full": lambda x, y: PCA(3, svd_solver="full").fit_transform(x),
    "PCA, eigh": lambda x, y: PCA(3, svd_solver="covariance_eigh").fit_transform(x),
    "Ridge": lambda x, y: Ridge(solver="svd").fit(x, y).predict(x),
    "RidgeCV": lambda x, y: RidgeCV().fit(x, y).predict(x),
    "LDA": lambda x, y: LinearDiscriminantAnalysis().fit(x, y > 0).predict_proba(x),
    "LogisticRegression": lambda x, y: LogisticRegression().fit(x, y > 0).predict_proba(x),
    "GaussianMixture": lambda x, y: GaussianMixture(2, **_MIXTURE).fit(x).covariances_,
    "GaussianNB": lambda x, y: GaussianNB().fit(x, y > 0).predict_proba(x),
    "StandardScaler": lambda x, y: StandardScaler().fit_transform(x),
    "MinMaxScaler": lambda x, y: MinMaxScaler(clip=True).fit_transform(x),
    "MaxAbsScaler": lambda x, y: MaxAbsScaler().fit_transform(x),
    "Normalizer": lambda x, y: Normalizer().fit_transform(x),
    "Binarizer": lambda x, y: Binarizer().fit_transform(x),
    "KernelCenterer": lambda x, y: KernelCenterer().fit_transform(x @ x.T),
    "LabelEncoder": lambda x, y: LabelEncoder().fit_transform(y.astype("int64")),
    "PolynomialFeatures": lambda x, y: PolynomialFeatures(2).fit_transform(x),
    "rbf_kernel": lambda x, y: metrics.pairwise.rbf_kernel(x),
    "cosine_similarity": lambda x, y: metrics.pairwise.cosine_similarity(x),
    "euclidean_distances": lambda x, y: metrics.pairwise.euclidean_distances(x),
    "r2_score": lambda x, y: metrics.r2_score(y, x[:, 0]),
    "f1_score": lambda x, y: metrics.f1_score(y > 0, x[:, 0] > 0),
    "weighted f1_score": lambda x, y: metrics.f1_score(y > 0, x[:, 0] > 0, sample_weight=abs(x[:, 1])),
    "balanced classes": lambda x, y: LogisticRegression(class_weight="balanced").fit(x, (y > 1) * 1).coef_,
    "median_absolute_error": lambda x, y: metrics.median_absolute_error(y, x[:, 0]),
    "train_test_split": lambda x, y: train_test_split(x, random_state=0)[0],
    "cross_val_predict": lambda x, y: cross_val_predict(Ridge(solver="svd"), x, y),
    "oaconvolve": lambda x, y: signal.oaconvolve(y, y[:9]),
    "fftconvolve": lambda x, y: signal.fftconvolve(x, x[:5, :3], mode="same"),
    "hilbert": lambda x, y: signal.hilbert(y),
    "resample": lambda x, y: signal.resample(y, 64),
    "rfft2": lambda x, y: fft.rfft2(x),
    "logsumexp": lambda x, y: special.logsumexp(x, axis=0),
    "softmax": lambda x, y: special.softmax(x, axis=1),
    "zscore": lambda x, y: stats.zscore(x),
    "rankdata": lambda x, y: stats.rankdata(y),
    "quantile": lambda x, y: stats.quantile(x, 0.3, axis=0),
    "skew": lambda x, y: stats.skew(x),
    "ttest_ind": lambda x, y: stats.ttest_ind(x[:, 0], y).pvalue,
    "pearsonr": lambda x, y: stats.pearsonr(x[:, 0], y).statistic,
    "whiten": lambda x, y: cluster.vq.whiten(x),
    "Rotation": lambda x, y: spatial.transform.Rotation.from_quat(x[:, :4]).as_matrix(),
    "einops reduce": lambda x, y: einops.reduce(x, "a b -> b", "max"),
    "einops repeat": lambda x, y: einops.repeat(y, "n -> n k", k=3),
    "einops pack": lambda x, y: einops.pack([x, y], "n *")[0],
    "einops rearrange": lambda x, y: einops.rearrange(x, "(a b) c -> b (c a)", a=4),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_library_gives_numpys_result(service, name):
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((200, 10)), rng.standard_normal(200)
    expected = CALLS[name](x.copy(), y.copy())
    given = td.asarray(x), td.asarray(y)
    with sklearn.config_context(array_api_dispatch=True):
        got = CALLS[name](*given)
    assert isinstance(got, float if name.endswith(("_score", "_error")) else td.Tensor)
    np.testing.assert_allclose(got, expected, rtol=1e-7, atol=1e-7)
    np.testing.assert_array_equal(given[0], x)
