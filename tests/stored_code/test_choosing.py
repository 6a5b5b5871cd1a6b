"""Whose code runs, the file's or the program's."""

import pickle

import pytest

import gpupickle

NET = """
    LIMIT, CACHE = 10, {}
    def helper(x):
        return x + 1
    class Net:
        def predict(self, x):
            CACHE[x] = min(helper(x), LIMIT)
            return CACHE[x]
"""
EDITS = {  # by what changes: the edit, and the answer for 1
    "helper": (("x + 1", "x + 5"), 6),
    "LIMIT": (("= 10", "= 0"), 0),
    "Net.predict": (("return CACHE", "return -CACHE"), -2),
}


def saved(machine, define, **options):
    net = define(NET).Net()
    net.predict(3)
    data = gpupickle.dumps(net, **options)
    machine.leave()
    return data


def test_the_same_code_is_the_programs_class_however_it_is_laid_out(machine, define):
    data = saved(machine, define)
    code = define("\n\n" + NET.replace("return x + 1", "'''Adds.'''\n        return (x+1)  # one"))
    assert type(gpupickle.loads(data)) is type(pickle.loads(data)) is code.Net
    assert type(gpupickle.loads(data, code="saved")) is not code.Net


@pytest.mark.parametrize("name", EDITS)
def test_a_scripts_other_code_does_not_answer_for_the_saved(machine, name):
    data, (edit, answer) = saved(machine, machine.script), EDITS[name]
    machine.script(NET.replace(*edit))
    for loads in gpupickle.loads, pickle.loads:
        with pytest.warns(gpupickle.GPUPickleWarning, match=f"{name}.* file's code") as caught:
            assert loads(data).predict(1) == 2
        assert len(caught) == 1
    assert gpupickle.loads(data, code="saved").predict(1) == 2
    assert gpupickle.loads(data, code="live").predict(1) == answer


@pytest.mark.parametrize("name", EDITS)
def test_a_modules_other_code_is_used_and_named(machine, name):
    data, (edit, answer) = saved(machine, machine.module), EDITS[name]
    machine.module(NET.replace(*edit))
    with pytest.warns(gpupickle.GPUPickleWarning, match=f"which 'net.{name}' changed"):
        assert gpupickle.loads(data).predict(1) == answer
    assert gpupickle.loads(data, code="saved").predict(1) == 2
    assert gpupickle.loads(data, code="live").predict(1) == answer


def test_what_a_module_finds_out_about_its_machine_is_no_change(machine):
    source = "USE_CUDA, device = {}\nclass Net:\n def predict(self): return USE_CUDA, device"
    data = gpupickle.dumps(machine.module(source.format("True, 'cuda'")).Net())
    machine.leave()
    machine.module(source.format("False, 'cpu'"))
    assert gpupickle.loads(data).predict() == (False, "cpu")


def test_changed_code_must_pass_the_example(machine):
    data = saved(machine, machine.module, example=1)
    machine.module(NET.replace("x + 1", "1 + x"))
    with pytest.warns(gpupickle.GPUPickleWarning, match="net.helper"):
        assert gpupickle.loads(data).predict(1) == 2
    machine.leave()
    machine.module(NET.replace("x + 1", "x + 5"))
    with pytest.raises(gpupickle.LoadError, match=r"(?s)net\.helper.*other answers.*code="):
        gpupickle.loads(data)
    assert gpupickle.loads(data, code="saved").predict(1) == 2
    assert gpupickle.loads(data, code="live").predict(1) == 6


def test_two_files_do_not_meet(machine, define):
    code, files = define(NET), []
    for code.LIMIT in 1, 5:
        files.append(gpupickle.dumps(code.Net()))
    machine.leave()
    low, high, low_again = map(gpupickle.loads, (*files, files[0]))
    assert (low.predict(9), high.predict(9)) == (1, 5)
    assert type(low) is type(low_again)
    assert [net.predict(9) for net in gpupickle.loads(gpupickle.dumps([low, high]))] == [1, 5]


def test_a_repeated_save_has_what_changed_in_between(machine):
    code = machine.module("SIZES = {'a': [1]}\nclass Net:\n def f(self): return SIZES['a'][0]")
    files = [gpupickle.dumps(code.Net()), gpupickle.dumps(code.Net())]
    code.SIZES["a"][0] = 2
    files.append(gpupickle.dumps(code.Net()))
    code.Net.f = machine.module("def f(self): return 3", "other").f
    files.append(gpupickle.dumps(code.Net()))
    machine.leave()
    assert [gpupickle.loads(data).f() for data in files] == [1, 1, 2, 3]


def test_another_projects_module_of_the_same_name_is_left_alone(machine):
    machine.module("def helper(x): return x + 1", "utils")
    code = machine.module("import utils\nclass Net:\n def f(self): return utils.helper(1)")
    data = gpupickle.dumps(code.Net())
    machine.leave()
    theirs = machine.module("def helper(x): return 0", "utils"), machine.module("")
    assert gpupickle.loads(data).f() == 2
    assert theirs[0].helper(1) == 0 and not hasattr(theirs[1], "Net")


def test_a_module_that_cannot_be_imported_here_gives_way(machine):
    data = saved(machine, machine.module)
    machine.write("net.py", "import a_package_for_training")
    assert gpupickle.loads(data).predict(1) == 2


@pytest.mark.parametrize("options", [{"code": "mine"}, {"code": "saved", "safe": True}])
def test_a_bad_choice(options):
    with pytest.raises(ValueError, match="code"):
        gpupickle.loads(gpupickle.dumps(1), **options)
