import json
import textwrap
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpupickle.patching import Patcher, Scope, Scoped, caller, wrap_for_good


def tagging(owner, name, tag, how="wrap", rank=0):
    def wrapper(original, *args):
        return f"{tag}({original(*args)})"

    patcher = Patcher(lambda patcher: getattr(patcher, how)(owner, name, wrapper), rank)
    return Scoped(lambda: Scope([patcher]))


@pytest.mark.parametrize("entered", [0, 1])
@pytest.mark.parametrize("left", [0, 1])
def test_two_patchers_of_one_function_begin_and_end_in_any_order(entered, left):
    owner = types.ModuleType("owner")
    owner.show = str
    scopes = [tagging(owner, "show", "ab"[rank], rank=rank) for rank in (0, 1)]
    scopes[entered].__enter__()
    scopes[1 - entered].__enter__()
    assert owner.show(1) == "b(a(1))"
    scopes[left].__exit__(None, None, None)
    assert owner.show(1) == f"{'ba'[left]}(1)"
    scopes[1 - left].__exit__(None, None, None)
    assert owner.show is str


def test_a_function_is_patched_under_a_name_that_it_was_given_earlier():
    dedent, code = textwrap.dedent, textwrap.dedent.__code__
    with tagging(textwrap, "dedent", "a", how="wrap_everywhere"):
        assert dedent(" x") == "a(x)"
    assert dedent.__code__ is code


def test_an_inherited_method_is_inherited_again_afterwards():
    class Encoder(json.JSONEncoder):
        pass

    with tagging(Encoder, "encode", "a"):
        assert Encoder().encode(1) == "a(1)"
    assert "encode" not in vars(Encoder)


def test_a_replacement_that_the_program_makes_inside_the_scope_stays():
    owner = types.ModuleType("owner")
    owner.show = str
    scoped = tagging(owner, "show", "a")
    with scoped:
        owner.show = hex
    assert owner.show is hex
    with scoped:
        assert owner.show(1) == "a(0x1)"


def test_a_patch_for_good_acts_on_every_thread_and_outlasts_a_scope():
    owner = types.ModuleType("owner")
    owner.show = str
    with tagging(owner, "show", "a"):
        wrap_for_good(owner, "show", lambda original, value: original(-value))
    with ThreadPoolExecutor(1) as other:
        assert other.submit(owner.show, 1).result() == owner.show(1) == "-1"


def test_a_wrapper_is_told_who_called_the_patched_function():
    def install(patcher):
        patcher.wrap_everywhere(textwrap, "dedent", lambda original, text: caller())

    with Scoped(lambda: Scope([Patcher(install)])):
        assert textwrap.dedent("") == __name__


def test_looking_at_a_manager_does_not_close_its_scope():
    with (scoped := tagging(textwrap, "dedent", "a")):
        assert hasattr(scoped, "__exit__")
        assert textwrap.dedent("x") == "a(x)"
