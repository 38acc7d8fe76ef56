"""Detects a recording's turns, and their speakers by channel or by voice."""

import logging
from numbers import Integral
from pathlib import Path

from emojax.encoders.resemblyzer import load_speaker_encoder
from emojax.errors import UserError
from emojax.features.audio import AudioError
from emojax.features.audio.crosstalk import has_duplicate_channels, suppress_crosstalk
from emojax.features.audio.segmentation import compute_turn_times, find_fragments, find_turns, score_pauses
from emojax.features.speakers import MAX_SPEAKERS, Diariser
from emojax.inference.pipeline import InferencePipeline
from emojax.inference.timeline.recording import DecodedRecording, detect_voice_activity
from emojax.inference.timeline.result import TurnSpan

log = logging.getLogger("emojax")


def check_speaker_options(speakers: int | None, channels: bool, has_turn_file: bool) -> None:
    """Raises `UserError` for an invalid count, or for more than one source of speakers."""
    if channels and has_turn_file:
        raise UserError("A file of turns names the speakers itself. Pass either turns or channels.")
    if speakers is None:
        return
    if isinstance(speakers, bool) or not isinstance(speakers, Integral) or not 1 <= speakers <= MAX_SPEAKERS:
        raise UserError(f"speakers must be an integer from 1 to {MAX_SPEAKERS}, not {speakers!r}.")
    if channels or has_turn_file:
        option = "channels" if channels else "turns"
        raise UserError(f"With {option}, the speakers are already known. Pass either speakers or {option}.")


def create_diariser(
    model: InferencePipeline, speakers: int | None, channels: bool, has_turn_file: bool
) -> Diariser | None:
    """None if the speakers have another source, or if the encoder is unavailable and no count was requested."""
    check_speaker_options(speakers, channels, has_turn_file)
    if channels or has_turn_file:
        return None
    try:
        return Diariser(load_speaker_encoder(model.speaker_encoder_path), speakers)
    except UserError as error:
        if speakers is not None:
            raise
        log.warning("The turns will have no speakers. %s", error)
        return None


def detect_spans(
    decoded: DecodedRecording, recording: Path, channels: bool, diariser: Diariser | None
) -> list[TurnSpan]:
    hint = "so speakers cannot be separated by channel. Read it without channels, to separate them by voice."
    if channels and decoded.sample_count and decoded.channel_count == 1:
        raise AudioError(f"{recording.name} has one channel, {hint}")
    activity = detect_voice_activity(decoded)
    if channels and has_duplicate_channels(activity):
        raise AudioError(f"The channels of {recording.name} hold the same sound, {hint}")
    spans = []
    for channel, (probabilities, levels) in enumerate(zip(suppress_crosstalk(activity), activity.levels, strict=True)):
        fragments = find_fragments(probabilities, levels)
        if diariser:
            turns = diariser.diarise(decoded.read_mono_samples, fragments, levels)
            names = [f"speaker {speaker_id + 1}" for speaker_id in turns.speaker_ids]
        else:
            turns = find_turns(fragments, score_pauses(fragments, levels))
            names = [f"channel {channel}" if channels else ""] * len(turns.speaker_ids)
        times = compute_turn_times(fragments, turns, len(levels))
        spans += [TurnSpan(start, end, name, channel=channel) for (start, end), name in zip(times, names, strict=True)]
    return spans
