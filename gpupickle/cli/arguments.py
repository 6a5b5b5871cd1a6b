"""The command's arguments and help."""

import argparse
import json
from typing import Any

from gpupickle.files.compression import CODECS
from gpupickle.version import __version__

_EXAMPLES = {
    "inspect": ["inspect model.pkl", "inspect --json s3://bucket/model.pt"],
    "convert": [
        "convert gpu.pkl portable.pkl",
        "convert --unwrap checkpoint.pt weights.safetensors",
        "convert old.pkl new.pkl --rename __main__.Net=nets.Net",
        "convert multi_gpu.h5 single.h5",
    ],
    "verify": ["verify checkpoints/*.pkl"],
}


def _pair(text: str) -> tuple[str, str]:
    old, _, new = text.partition("=")
    if not (old and new):
        raise argparse.ArgumentTypeError(f"expected two parts joined by '=', not {text!r}")
    return old, new


def _limit(text: str) -> tuple[str, int]:
    name, value = _pair(text)
    return name, int(value)


def _help(summary: str, examples: list[str]) -> dict[str, Any]:
    epilog = "examples:" + "".join(f"\n  gpupickle {example}" for example in examples)
    layout = argparse.RawDescriptionHelpFormatter
    return {"description": summary, "epilog": epilog, "formatter_class": layout}


def parser() -> argparse.ArgumentParser:
    summary = "Look inside, convert and check model files, without running any of their code."
    main = argparse.ArgumentParser(
        "gpupickle", **_help(summary, [e[0] for e in _EXAMPLES.values()])
    )
    main.add_argument("--version", action="version", version=f"gpupickle {__version__}")
    commands = main.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> Any:
        return commands.add_parser(name, help=summary, **_help(summary, _EXAMPLES[name]))

    inspect = command("inspect", "list what a file holds and needs")
    inspect.add_argument("files", nargs="+", metavar="FILE", help="a path or a URL")
    inspect.add_argument("--all", action="store_true", help="list every array and name")
    inspect.add_argument("--json", action="store_true", help="print everything, as JSON")

    convert = command("convert", "write a portable pickle, or the weights alone")
    convert.add_argument("src", metavar="SRC", help="a path or a URL")
    convert.add_argument("dst", metavar="DST", help="ends in .pkl, .safetensors, .npz or .h5")
    convert.add_argument("--unwrap", action="store_true", help="remove torch's multi-GPU wrappers")
    convert.add_argument(
        "--rename",
        type=_pair,
        action="append",
        default=[],
        metavar="OLD=NEW",
        help="rename a class or a module; may be repeated",
    )
    convert.add_argument(
        "--compress",
        nargs="?",
        const="gzip",
        choices=list(CODECS),
        metavar="CODEC",
        help=f"{', '.join(CODECS)}; gzip if none is given",
    )
    convert.add_argument("--force", action="store_true", help="replace DST if it exists")
    convert.add_argument(
        "--keras", type=int, choices=(2, 3), default=3, help="write for Keras 3, or 2 for tf_keras"
    )
    convert.add_argument("--architecture", metavar="JSON", help="for a Keras weights-only file")

    verify = command("verify", "test every checksum in a file")
    verify.add_argument("files", nargs="+", metavar="FILE", help="a path or a URL")

    for each in inspect, convert, verify:
        each.add_argument("--storage-options", type=json.loads, metavar="JSON", help="for fsspec")
        each.add_argument(
            "--limit",
            type=_limit,
            action="append",
            default=[],
            metavar="NAME=N",
            help="set nesting or decompressed_bytes",
        )
    return main
