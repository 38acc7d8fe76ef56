"""Evaluate a saved model on labelled data."""

import argparse
from collections.abc import Sequence

from emojax.cli.flags import add_inference_flags, add_overwrite_flag, create_parser, parse_path
from emojax.cli.process import handle_cli_errors
from emojax.evaluation.condition_names import CONDITIONS, NOISE, NON_SPEECH


def main(arguments: Sequence[str] | None = None) -> None:
    parser = create_parser("evaluate", __doc__)
    add_inference_flags(parser)
    parser.add_argument(
        "data",
        type=parse_path,
        metavar="DATA",
        help="a manifest, a directory with a subdirectory for each class, or an EmotionLines JSON file",
    )
    parser.add_argument(
        "--output",
        required=True,
        type=parse_path,
        metavar="DIR",
        help="the directory for predictions.csv, metrics.json and report.html",
    )
    parser.add_argument(
        "--class-map",
        action="append",
        default=[],
        metavar="OLD=NEW,...",
        help="rename labels and merge the model's classes, as in joy=happy,calm=neutral; OLD= leaves a label unscored",
    )
    parser.add_argument(
        "--by",
        action="append",
        default=[],
        metavar="COLUMN",
        help="also score each value of this manifest column; may be repeated",
    )
    parser.add_argument(
        "--conditions",
        nargs="?",
        const="all",
        default=[],
        type=_parse_conditions,
        metavar="NAME,...",
        help=f"also score degraded audio, under all of these or those listed: {', '.join(CONDITIONS)}",
    )
    parser.add_argument(
        "--noise",
        type=parse_path,
        metavar="DIR",
        help=f"speech-free recordings for the conditions {NOISE} and {NON_SPEECH} (default: synthesised noise)",
    )
    add_overwrite_flag(parser)
    flags = parser.parse_args(arguments)
    if flags.noise and {NOISE, NON_SPEECH}.isdisjoint(flags.conditions):
        parser.error(f"--noise needs --conditions, with {NOISE} or {NON_SPEECH}")
    with handle_cli_errors():
        from emojax.cli.evaluation import evaluate_model

        evaluate_model(flags)


def _parse_conditions(text: str) -> list[str]:
    names = {name.strip().lower().replace("-", "_") for name in text.split(",")}
    if not names <= {"all", *CONDITIONS}:
        raise argparse.ArgumentTypeError(f"expected all, or some of {','.join(CONDITIONS)}, not {text!r}")
    return [name for name in CONDITIONS if names & {name, "all"}]


if __name__ == "__main__":
    main()
