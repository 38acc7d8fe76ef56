"""The flags that several commands share, and their value parsers."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from emojax.errors import UserError


def create_parser(command: str, description: str | None) -> argparse.ArgumentParser:
    formatter = argparse.RawDescriptionHelpFormatter
    return argparse.ArgumentParser(
        f"emojax {command}", description=description, formatter_class=formatter, allow_abbrev=False
    )


def parse_with_config(
    parser: argparse.ArgumentParser, arguments: Sequence[str] | None
) -> tuple[argparse.Namespace, dict[str, str]]:
    """Adds `--config` and the cluster flags, and parses. Returns the flags and the `--config.KEY=VALUE` overrides."""
    parser.add_argument(
        "--config",
        required=True,
        metavar="FILE[:VARIANT]",
        help="a config file or a bundled config's name, such as configs/cad.py:friends, or cad",
    )
    cluster = parser.add_argument_group("multi-process training")
    cluster.add_argument("--cluster", metavar="HOST:PORT", help="the coordinator's address, or auto on a TPU pod")
    cluster.add_argument("--hosts", type=int, metavar="N", help="the number of processes")
    cluster.add_argument("--host", type=int, metavar="I", help="this process's index, from 0")
    parser.epilog = "--config.KEY=VALUE overrides one setting, as in --config.train.epochs=5"
    arguments = sys.argv[1:] if arguments is None else arguments
    override_flags = {argument.partition("=")[0] for argument in arguments if argument.startswith("--config.")}
    for name in override_flags:
        parser.add_argument(name, dest=name, help=argparse.SUPPRESS)
    flags = parser.parse_args(arguments)
    if flags.cluster is None and (flags.hosts, flags.host) != (None, None):
        parser.error("--hosts and --host need --cluster")
    return flags, {name.removeprefix("--config."): getattr(flags, name) for name in sorted(override_flags)}


def add_model_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model", required=True, type=parse_path_or_uri, metavar="DIR", help="a saved model, or a run directory"
    )


def add_inference_flags(parser: argparse.ArgumentParser) -> None:
    """Adds `--model` and the options that `predict`, `evaluate` and `serve` share."""
    add_model_flag(parser)
    parser.add_argument(
        "--prior",
        type=parse_prior,
        help="the class prior: equal, training, or weights such as joy=0.2,neutral=0.8 (default: the model's own)",
    )
    parser.add_argument(
        "--min-confidence",
        type=_parse_confidence,
        metavar="P",
        help="mark a row as abstained if its predicted class has a probability below P, such as 0.7 (default: off)",
    )
    parser.add_argument(
        "--all-sounds",
        action="store_true",
        help="classify any audible clip, without the voice detector, as for a model of laughs or cries",
    )
    parser.add_argument(
        "--column",
        action="append",
        default=[],
        metavar="NAME=YOURS",
        help="map a manifest column to its name in your file, as in text=Message",
    )
    parser.add_argument(
        "--transcripts",
        default="auto",
        metavar="SOURCE",
        help="auto (the input's text, else local Whisper), corpus, whisper, a file, or the cloud services google and "
        "wit",
    )
    parser.add_argument(
        "--whisper", default="", metavar="NAME", help="a Whisper model's name or directory (default: the model's own)"
    )
    parser.add_argument(
        "--precision",
        default="",
        choices=("float32", "tensorfloat32", "bfloat16"),
        help="tensorfloat32 (on a GPU) and bfloat16 are faster on recent hardware, and less exact "
        "(default: as when the model was evaluated)",
    )
    parser.add_argument(
        "--enrol",
        action="append",
        default=[],
        type=parse_path,
        metavar="CLIPS",
        help="neutral speech, for a model that normalises by it: a manifest with speakers, an audio file or a "
        "directory",
    )


def add_overwrite_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="replace an existing file even if this command did not write it; an input is never replaced",
    )


def expand_home(text: str) -> Path:
    """Shells do not expand the `~` in `--flag=~/file`, and `Path.expanduser` raises on a name such as ~$calls.xlsx."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


def parse_path(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("the path is empty")
    if "://" in text:
        raise argparse.ArgumentTypeError(f"{text} is a URI, and only local paths are supported")
    path = expand_home(text)
    return path.absolute() if str(path).startswith("~") else path


def parse_path_or_uri(text: str) -> Path | str:
    return text if "://" in text else parse_path(text)


def parse_prior(text: str) -> str | dict[str, float]:
    if "=" not in text:
        return text
    try:
        return {name.strip(): float(weight) for name, _, weight in (item.rpartition("=") for item in text.split(","))}
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected CLASS=NUMBER,CLASS=NUMBER, not {text!r}") from None


def _parse_confidence(text: str) -> float:
    from emojax.scoring.abstention import check_min_confidence  # Imports NumPy, which `--help` does not need.

    try:
        check_min_confidence(value := float(text))
    except (ValueError, UserError):
        raise argparse.ArgumentTypeError(f"expected a number from 0 to 1, such as 0.7, not {text!r}") from None
    return value
