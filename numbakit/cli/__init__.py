"""The command line: `python -m numbakit bench`, `demo`, `info` or `warmup`."""

import argparse
import io
import sys
from collections.abc import Sequence
from pathlib import Path

from numbakit.cli import bench, demo, examples, info, warmup


def step_count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of steps")
    return int(text)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m numbakit")
    commands = parser.add_subparsers(dest="command", required=True)
    timer = commands.add_parser(
        "bench", help="time a whole model, beside onnxruntime if it is here"
    )
    timer.add_argument("file", type=Path, metavar="FILE", help="an ONNX or Keras model")
    trainer = commands.add_parser("demo", help="train a character-level language model")
    trainer.add_argument(
        "--text", type=Path, metavar="FILE", help="UTF-8 text (default: Python's help topics)"
    )
    trainer.add_argument(
        "--steps", type=step_count, default=1500, help="updates to make (default: %(default)s)"
    )
    commands.add_parser("info", help="show versions, vector width, threads, BLAS and CUDA")
    warmer = commands.add_parser("warmup", help="compile kernels into the cache")
    warmer.add_argument(
        "targets",
        nargs="*",
        metavar="FILE_OR_NAME",
        help=f"a model or weight file, or one of {', '.join(warmup.BY_NAME)} (default: all those)",
    )
    warmer.add_argument(
        "--gpu", metavar="SM", help="compile for this GPU instead, as sm_90; none need be here"
    )
    for each in (timer, warmer):
        each.add_argument(
            "--input",
            type=examples.setting,
            action="append",
            default=[],
            metavar="NAME=X",
            help=examples.HELP,
        )
    args = parser.parse_args(arguments)

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a sample may hold any character
    try:
        if args.command == "bench":
            bench.run(args.file, dict(args.input))
        elif args.command == "demo":
            demo.run(args.text, args.steps)
        elif args.command == "info":
            info.run()
        elif args.gpu is None:
            warmup.run(args.targets, dict(args.input))
        else:
            warmup.run_for_gpu(args.gpu, args.targets)
    except KeyboardInterrupt:
        sys.exit(130)
