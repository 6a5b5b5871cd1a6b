import pytest

from tests.fuzz import target

FINDINGS = sorted((target.DATA / "fuzz").iterdir())


@pytest.mark.parametrize("path", FINDINGS, ids=lambda path: path.name)
def test_what_the_fuzzer_found_gives_a_result_or_an_error_of_ours(path):
    target.check(path.read_bytes())
