"""The number of factors that `factor_analysis` takes by default."""

import dask.array as da
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import dimpipe
from dimpipe.base.inputs import as_dataset
from dimpipe.decomposition import parallel_analysis

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# Each turns Gaussian columns into others that keep their dependence.
KINDS = {
    "gaussian": lambda z: z,
    "skewed": lambda z: np.exp(1.5 * z),
    "binary": lambda z: z > 0.5,
    "rare": lambda z: z > 2.3,
    "nearly always": lambda z: z > -2.3,
    "sparse": lambda z: np.where(z > 2, np.exp(z), 0),
    "spiky": lambda z: np.where(z > 2, np.exp(3 * z - 6), 0),
}


def planted(rows, columns, factors, seed=0, loading=0.7):
    random = np.random.default_rng(seed)
    noise = random.standard_normal((rows, columns))
    if not factors:
        return noise
    common = random.standard_normal((rows, factors))[:, np.arange(columns) % factors]
    return loading * common + np.sqrt(1 - loading**2) * noise


def supported(x):
    return dimpipe.FactorAnalysis(max_iter=1).fit(x).n_supported_


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [(600, 40), (70, 60), (40, 150)])
def test_independent_columns_seldom_give_a_factor(kind, shape):
    counts = [supported(KINDS[kind](planted(*shape, 0, seed))) for seed in range(10)]
    assert np.count_nonzero(counts) <= 2


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "spiky"])
def test_planted_factors_are_counted_in_any_units(kind):
    # Each cell copies its column's factor or is its own, so that there are just four.
    random = np.random.default_rng(0)
    copies = random.standard_normal((4000, 4))[:, np.arange(48) % 4]
    cells = np.where(random.random((4000, 48)) < 0.6, copies, planted(4000, 48, 0, seed=1))
    x = KINDS[kind](cells) * np.logspace(-6, 6, 48)
    assert supported(x) == supported(scipy.sparse.csr_array(x.astype(np.float32))) == 4


@pytest.mark.parametrize("kind", ["gaussian", "binary"])
def test_planted_factors_are_counted_in_wide_data(kind):
    assert supported(KINDS[kind](planted(100, 400, 3, loading=0.35))) == 3


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array, da.from_array])
def test_simulated_shuffles_have_the_eigenvalues_of_real_ones(kind, form, small_blocks):
    x, random = KINDS[kind](planted(800, 30, 0)).astype(float), np.random.default_rng(1)
    standardized = as_dataset(form(x)).rescaled(x.mean(axis=0), x.std(axis=0, ddof=1))
    outliers = parallel_analysis._find_tails(standardized, np.eye(30)).outliers(800)
    ours = [np.linalg.eigvalsh(outliers.shuffled_correlation(random)) for _ in range(60)]
    real = [np.linalg.eigvalsh(np.corrcoef(random.permuted(x, axis=0).T)) for _ in range(60)]
    assert_allclose(np.mean(ours, axis=0)[-10:], np.mean(real, axis=0)[-10:], rtol=0.05)


@pytest.mark.parametrize(("kind", "shape"), [("skewed", (1000, 60)), ("spiky", (4000, 48))])
def test_outlying_rows_add_no_factors(kind, shape):
    assert all(supported(KINDS[kind](planted(*shape, 4, seed))) <= 4 for seed in range(4))


def test_outlying_rows_add_no_factors_to_wide_data():
    assert supported(np.exp(planted(200, 500, 4))) == 4


def test_rare_coincidences_among_many_rows_are_no_factors():
    x = scipy.sparse.random_array((300_000, 200), density=4e-5, rng=0, format="csr")
    assert supported(x) == 0


def test_with_no_factor_one_is_kept_and_that_is_said():
    with pytest.warns(UserWarning, match="parallel analysis finds no factor"):
        assert dimpipe.FactorAnalysis().fit(planted(500, 30, 0)).n_components_ == 1


@pytest.mark.parametrize(("loading", "passes"), [(0.7, []), (0.3, ["outliers"])])
def test_only_a_doubtful_count_takes_a_second_pass(loading, passes):
    with dimpipe.settings() as session:
        assert supported(planted(3000, 30, 3, loading=loading)) == 3
    assert session.passes == ["covariance", *passes]


@pytest.mark.parametrize(
    ("file", "options", "published"),
    [
        ("HolzingerSwineford1939.csv", {"columns": [f"x{at}" for at in range(1, 10)]}, 3),
        ("bfi.csv", {"exclude": ["gender", "education", "age"], "drop_incomplete_rows": True}, 5),
    ],
)
def test_questionnaires_have_the_factors_of_their_design(reference_data, file, options, published):
    assert supported(dimpipe.read(reference_data / file, **options)) == published


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_count_that_is_in_doubt_does_not_turn_on_rounding():
    random = np.random.default_rng(0)
    factors, mixing = random.exponential(size=(120, 3)), random.random((3, 8)) ** 2
    x = factors @ (mixing * [[3], [2], [1]]) + 0.3 * random.normal(size=(120, 8))
    x = np.maximum(x - 0.5, 0)
    x[:, :2] += 0.02 * random.random((120, 2))
    units = random.uniform(0.5, 2, (30, 8))
    assert len({dimpipe.FactorAnalysis().fit(x * unit).n_supported_ for unit in units}) == 1
