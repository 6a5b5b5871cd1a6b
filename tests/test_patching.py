import json
import textwrap
import types

import pytest

from gpupickle.patching import Patcher


def tagging(owner, name, tag, how="wrap", rank=0):
    def wrapper(original, *args):
        return f"{tag}({original(*args)})"

    return Patcher(lambda patcher: getattr(patcher, how)(owner, name, wrapper), rank)


@pytest.mark.parametrize("entered", [0, 1])
@pytest.mark.parametrize("left", [0, 1])
def test_two_patchers_of_one_function_begin_and_end_in_any_order(entered, left):
    owner = types.ModuleType("owner")
    owner.show = str
    blocks = [tagging(owner, "show", "ab"[rank], rank=rank).block() for rank in (0, 1)]
    blocks[entered].__enter__()
    blocks[1 - entered].__enter__()
    assert owner.show(1) == "b(a(1))"
    blocks[left].__exit__(None, None, None)
    assert owner.show(1) == f"{'ba'[left]}(1)"
    blocks[1 - left].__exit__(None, None, None)
    assert owner.show is str


def test_a_function_is_patched_under_a_name_that_it_was_given_earlier():
    dedent, code = textwrap.dedent, textwrap.dedent.__code__
    with tagging(textwrap, "dedent", "a", how="wrap_everywhere").block():
        assert dedent(" x") == "a(x)"
    assert dedent.__code__ is code


def test_an_inherited_method_is_inherited_again_afterwards():
    class Encoder(json.JSONEncoder):
        pass

    with tagging(Encoder, "encode", "a").block():
        assert Encoder().encode(1) == "a(1)"
    assert "encode" not in vars(Encoder)


def test_a_replacement_that_the_program_makes_inside_the_block_stays():
    owner = types.ModuleType("owner")
    owner.show = str
    patcher = tagging(owner, "show", "a")
    with patcher.block():
        owner.show = hex
    assert owner.show is hex
    with patcher.block():
        assert owner.show(1) == "a(0x1)"
