"""``gpupickle convert``."""

import argparse
import sys

import gpupickle
from gpupickle.cli.common import (
    add_reading_options,
    for_each_file,
    pair,
    printable,
    reading_options,
)
from gpupickle.files.codecs import CODECS

SUMMARY = "write a portable pickle, a torch file, or the weights alone"
EXAMPLES = [
    "gpu.pkl portable.pkl",
    "--unwrap checkpoint.pt weights.safetensors",
    "gpu.ckpt cpu.ckpt",
    "last.ckpt model.safetensors --key state_dict --dtype bfloat16",
    "checkpoint-500/ out/model.safetensors --max-shard-size 5GB",
    "old.pkl new.pkl --rename __main__.Net=nets.Net",
    "multi_gpu.h5 single.h5",
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("src", metavar="SRC", help="a file or a folder: a path or a URL")
    parser.add_argument(
        "dst", metavar="DST", help="ends in .pkl, .pt, .pth, .ckpt, .safetensors, .npz or .h5"
    )
    parser.add_argument("--key", help="take this part only, such as state_dict")
    parser.add_argument("--dtype", help="cast floating-point arrays, such as to bfloat16")
    parser.add_argument("--max-shard-size", metavar="SIZE", help="write shards, such as of 5GB")
    parser.add_argument("--unwrap", action="store_true", help="remove torch's multi-GPU wrappers")
    parser.add_argument(
        "--rename",
        type=pair,
        action="append",
        default=[],
        metavar="OLD=NEW",
        help="rename a class or a module; may be repeated",
    )
    parser.add_argument(
        "--compress",
        nargs="?",
        const="gzip",
        choices=list(CODECS),
        metavar="CODEC",
        help=f"{', '.join(CODECS)}; gzip if none is given",
    )
    parser.add_argument("--force", action="store_true", help="replace DST if it exists")
    parser.add_argument(
        "--keras", type=int, choices=(2, 3), default=3, help="write for Keras 3, or 2 for tf_keras"
    )
    parser.add_argument("--architecture", metavar="JSON", help="for a Keras weights-only file")
    add_reading_options(parser)


def with_codec(words: list[str], parser: argparse.ArgumentParser) -> list[str]:
    """Spell out the default codec, unless the command has a word to spare beside SRC and DST.

    Left alone, argparse would take whatever follows ``--compress`` for a codec.
    """
    spelled = ["--compress=gzip" if word == "--compress" else word for word in words]
    return words if words[:1] != ["convert"] or parser.parse_known_args(spelled)[1] else spelled


def run(arguments: argparse.Namespace) -> int:
    names = (
        "key",
        "dtype",
        "max_shard_size",
        "unwrap",
        "compress",
        "force",
        "keras",
        "architecture",
    )
    options = {name: getattr(arguments, name) for name in names} | reading_options(arguments)
    options |= {"rename": dict(arguments.rename), "progress": sys.stderr.isatty()}

    def convert(src: str) -> None:
        gpupickle.convert(src, arguments.dst, **options)
        print(f"wrote {printable(arguments.dst)}")

    return for_each_file([arguments.src], convert)
