import pytest
from sklearn.datasets import load_iris

import gaussjax as gj
from tests.helpers import close, gaussian
from tests.helpers import mixture as some_mixture

IRIS = load_iris().data


@pytest.mark.parametrize("convert", [gj.to_numpyro, gj.to_distrax])
def test_other_libraries_give_the_same_density(convert, broadcasting):
    for model in (gaussian("factors")[0], some_mixture(), some_mixture("diag")):
        close(convert(model).log_prob(IRIS), model.log_prob(IRIS), 1e-5)
