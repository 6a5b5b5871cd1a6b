"""The table of idioms holds under the redirect, and on a GPU as far as no kernel is needed."""

import pytest

import gpupickle
from tests.redirecting.idioms import IDIOMS, WITHOUT_KERNELS, result_of


@pytest.mark.parametrize("idiom", IDIOMS)
def test_under_the_redirect(idiom):
    with gpupickle.redirect(pretend_gpu=True):
        assert result_of(idiom) == IDIOMS[idiom]


@pytest.mark.parametrize("idiom", WITHOUT_KERNELS)
def test_on_a_gpu(one_gpu, idiom):
    assert one_gpu(result_of, idiom) == IDIOMS[idiom]


@pytest.mark.parametrize("idiom", WITHOUT_KERNELS)
def test_the_redirect_changes_nothing_on_a_gpu(one_gpu, idiom):
    assert one_gpu(lambda: gpupickle.redirect()(result_of)(idiom)) == IDIOMS[idiom]
