"""A real GPU gives what the redirect is held to."""

import pytest

import gpupickle
from tests.redirecting.idioms import IDIOMS, result_of


@pytest.mark.parametrize("idiom", IDIOMS)
def test_on_a_gpu(gpu, idiom):
    assert gpu(result_of, idiom) == IDIOMS[idiom]


@pytest.mark.parametrize("idiom", IDIOMS)
def test_the_redirect_changes_nothing_on_a_gpu(gpu, idiom):
    assert gpu(lambda: gpupickle.redirect()(result_of)(idiom)) == IDIOMS[idiom]
