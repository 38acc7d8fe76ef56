"""Predict the emotion of each turn in some files, of one dialogue typed with --text, or along a recording."""

from collections.abc import Sequence

from emojax.cli.flags import add_inference_flags, add_overwrite_flag, create_parser, parse_path
from emojax.cli.process import handle_cli_errors


def main(arguments: Sequence[str] | None = None) -> None:
    parser = create_parser("predict", __doc__)
    add_inference_flags(parser)
    parser.add_argument(
        "inputs",
        nargs="*",
        type=parse_path,
        metavar="INPUT",
        help="a manifest, a chat, an EmotionLines JSON file, an audio file or a directory of audio files",
    )
    parser.add_argument("--text", action="append", default=[], help="one turn; repeat it for each turn of the dialogue")
    parser.add_argument(
        "--output",
        type=parse_path,
        metavar="FILE",
        help="FILE.csv or FILE.jsonl; for a timeline also FILE.rttm, FILE.vtt or FILE.html "
        "(default: CSV on standard output)",
    )
    add_overwrite_flag(parser)
    timeline_flags = parser.add_argument_group("long recordings")
    timeline_flags.add_argument(
        "--timeline", action="store_true", help="detect speech, and split it into timed turns by speaker"
    )
    speaker_flags = timeline_flags.add_mutually_exclusive_group()
    speaker_flags.add_argument(
        "--speakers", type=int, metavar="N", help="a timeline of N speakers (default: their count is estimated)"
    )
    speaker_flags.add_argument("--channels", action="store_true", help="a timeline in which each channel is a speaker")
    speaker_flags.add_argument(
        "--turns", type=parse_path, metavar="FILE", help="a timeline of the turns in an RTTM, SRT or WebVTT file"
    )
    flags = parser.parse_intermixed_args(arguments)
    is_timeline = flags.timeline or flags.channels or flags.turns or flags.speakers is not None
    if is_timeline and (flags.text or not flags.inputs):
        parser.error("a timeline needs a recording, and takes no --text")
    if bool(flags.inputs) == bool(flags.text):
        parser.error("give either input files or --text")
    if not is_timeline and flags.output and flags.output.suffix.lower() in (".rttm", ".vtt", ".html"):
        parser.error(f"only --timeline writes {flags.output.suffix}; without it, the name must end in .csv or .jsonl")
    with handle_cli_errors():
        from emojax.cli.prediction import predict_rows, predict_timelines

        (predict_timelines if is_timeline else predict_rows)(flags)


if __name__ == "__main__":
    main()
