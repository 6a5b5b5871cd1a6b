"""``gpupickle run``."""

import argparse
import os
import pickle
import re
import sys
import traceback

import gpupickle
from gpupickle.cli.common import FAILED, INTERRUPTED, MISUSED, say
from gpupickle.errors import DeviceError
from gpupickle.packages import is_known_device

SUMMARY = "run a Python program that was written for a GPU on the devices that are here"
EXAMPLES = [
    "demo.py --image cat.png",
    "--pretend-gpu -m package.module",
    "torchrun --nproc-per-node 2 train.py",
]

_WEIGHTS_ONLY = (
    "torch refused that file because loading it could run code, and gpupickle never overrides "
    "that.\nIf you trust the file, run the same command with TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1 "
    "in the environment.\nWhere the program itself says weights_only=True, change that instead."
)
_INSISTS_ON_A_GPU = (
    r"(?i)cuda\.is_available\(\)|(cuda|gpu)\w* (is )?(not available|required)"
    r"|(?s:(gpu|device_count|world_size).*ZeroDivisionError)"
)
_PRETEND = "if the program only insists on a GPU, `gpupickle run --pretend-gpu` reports one"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--device D] [--pretend-gpu] (SCRIPT | COMMAND | -m MODULE) [ARGS...]"
    parser.add_argument(
        "--device", metavar="D", help="where requests for a GPU go; auto by default"
    )
    parser.add_argument(
        "--pretend-gpu", action="store_true", help="tell the program that CUDA is available"
    )
    parser.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does"
    )
    parser.add_argument(
        "script", nargs=argparse.REMAINDER, metavar="SCRIPT", help="or a command; and its arguments"
    )


def run(arguments: argparse.Namespace) -> int:
    from gpupickle.interop import run as running  # which the other commands need not wait for

    is_module = arguments.module is not None
    words = (arguments.module or []) + arguments.script
    if words[:1] == ["--"]:
        del words[0]
    if not words:
        return _misused("name a script, or a module after -m")
    try:
        command = None if is_module else running.command_named(words[0])
        if not (is_module or command or os.path.exists(words[0])):
            return _misused(f"there is no script or command {words[0]}")
        device = arguments.device or os.environ.get("GPUPICKLE_DEVICE") or "auto"
        if device not in ("auto", "same") and not is_known_device(device):
            gpupickle.redirect(arguments.device)  # which says what is wrong with it
        running.cover_process(arguments.device, arguments.pretend_gpu)
        if command:
            running.run_command(command, words[1:])
    except DeviceError as error:
        return _misused(str(error))
    except OSError as error:
        return _misused(f"cannot run {words[0]}: {error.strerror}")
    try:
        (running.run_module if is_module else running.run_script)(words[0], words[1:])
    except SystemExit:
        raise
    except BaseException as error:
        running.hide_our_frames(error)
        sys.excepthook(type(error), error, error.__traceback__)
        _advise(error, arguments.pretend_gpu)
        return INTERRUPTED if isinstance(error, KeyboardInterrupt) else FAILED
    return 0


def _advise(error: BaseException, pretends_gpu: bool) -> None:
    text = "".join(traceback.format_exception(error, limit=-1))  # with the line of an `assert`
    if isinstance(error, pickle.UnpicklingError | RuntimeError) and "weights_only" in str(error):
        say(_WEIGHTS_ONLY)
    elif not pretends_gpu and re.search(_INSISTS_ON_A_GPU, text):
        say(_PRETEND)


def _misused(message: str) -> int:
    say(f"error: {message}")
    return MISUSED
