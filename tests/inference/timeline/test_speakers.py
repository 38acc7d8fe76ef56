from pathlib import Path

import numpy as np
import pytest

import emojax
from emojax.__main__ import main
from emojax.features.audio import SAMPLE_RATE
from emojax.inference.export import write_self_contained
from emojax.inference.timeline import TimedTurn, Timeline
from emojax.inference.timeline.turn_files import read_turn_file
from tests.inference.export.helpers import REFERENCE
from tests.inference.timeline.synthetic_calls import construct_fast_call, write_recording
from tests.runs import read_rows

TURN_INDICES = 2, 3, 4, 1, 8
SPEAKERS = ["speaker 1", "speaker 2", "speaker 1", "speaker 2", "speaker 1"]


@pytest.fixture(scope="module")
def model(fusion_run):
    return emojax.load(fusion_run.model_dir, transcripts="corpus")


@pytest.fixture
def call_path(tmp_path):
    return write_recording(tmp_path / "my call.wav", construct_fast_call(TURN_INDICES)[0])


def list_speakers(turns):
    """The speaker at the middle of each turn of the call."""
    middles = np.mean(construct_fast_call(TURN_INDICES)[1], axis=1)
    return [
        max((turn for turn in turns if turn.start <= time), key=lambda turn: turn.start).speaker for time in middles
    ]


def create_timeline(name, *speakers):
    turns = (TimedTurn(1.024 * index, index + 0.9, speaker, "", "", {}) for index, speaker in enumerate(speakers))
    return Timeline(Path(name), 9, ("joy",), tuple(turns))


@pytest.mark.usefixtures("seeded_speaker_encoder")
def test_rttm_of_several_recordings_reads_back(fusion_run, model, call_path, tmp_path):
    silence = write_recording(tmp_path / "silence.wav", np.zeros(SAMPLE_RATE))
    command = ["predict", f"--model={fusion_run.model_dir}", "--transcripts=corpus", str(call_path), str(silence)]
    for _ in range(2):
        main([*command, "--speakers=2", f"--output={tmp_path}/calls.rttm"])
    assert {len(line.split()) for line in (tmp_path / "calls.rttm").read_text().splitlines()} == {10}
    main([*command, f"--turns={tmp_path}/calls.rttm", f"--output={tmp_path}/calls.csv"])
    turns = model.timeline(call_path, speakers=2).turns
    assert list_speakers(turns) == SPEAKERS
    rows = [(float(row["start"]), float(row["end"]), row["speaker"]) for row in read_rows(tmp_path / "calls.csv")]
    assert rows == [(turn.start, turn.end, turn.speaker) for turn in turns]


@pytest.mark.parametrize("name", ["a b.wav", "a.wav.mp3", "take 1.5.dat", "Zoë\n.flac"])
@pytest.mark.parametrize("speakers", [("channel 0", "channel 1"), ("Mary Ann", "SPEAKER_00", "", "Guest 2", "7")])
def test_names_survive_rttm(tmp_path, caplog, name, speakers):
    create_timeline(name, *speakers).save(tmp_path / "out.rttm")
    assert {len(line.split()) for line in (tmp_path / "out.rttm").read_text("utf-8").splitlines()} == {10}
    (spans,) = read_turn_file(tmp_path / "out.rttm", [Path(name)])
    assert tuple(span.speaker for span in spans) == speakers
    assert not caplog.text


@pytest.mark.parametrize("edit", [("speaker_2", "Ann"), ("1.024", "1.100"), ("speaker_2", "speaker_0")])
def test_edited_rttm_needs_overwrite(tmp_path, edit):
    timeline, path = create_timeline("call.wav", "speaker 1", "speaker 2"), tmp_path / "call.rttm"
    timeline.save(path)
    original = path.read_text()
    path.write_text(original.replace(*edit))
    with pytest.raises(emojax.UserError, match="overwrite"):
        timeline.save(path)
    timeline.save(path, overwrite=True)
    assert path.read_text() == original


def test_missing_encoder_gives_short_turns_without_speakers(model, call_path, caplog):
    turns = model.timeline(call_path).turns
    assert {turn.speaker for turn in turns} == {""}
    assert len(turns) >= len(TURN_INDICES)
    assert [record.message.count("save it as") for record in caplog.records if record.levelname == "WARNING"] == [1]
    with pytest.raises(emojax.UserError, match="Could not download the speaker encoder"):
        model.timeline(call_path, speakers=2)


def test_fast_utterances_of_one_channel_stay_separate(model, tmp_path):
    samples, times = construct_fast_call([2, 4, 8, 6])
    turns = model.timeline(write_recording(tmp_path / "call.wav", samples, 0 * samples), channels=True).turns
    assert max(turn.end - turn.start for turn in turns) < np.diff(times).max() + 0.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"speakers": value}, "integer from 1 to 20") for value in (0, -1, 21, 2.5, "2", True)),
        ({"speakers": 2, "channels": True}, "either speakers or channels"),
        ({"speakers": 2, "turns": "call.rttm"}, "either speakers or turns"),
    ],
)
def test_invalid_speaker_count_is_rejected(model, options, message):
    with pytest.raises(emojax.UserError, match=message):
        model.timeline("absent.wav", **options)


def test_self_contained_copy_diarises_without_cache(fusion_run, call_path, tmp_path, seeded_speaker_encoder):
    write_self_contained(fusion_run.model_dir, tmp_path / "copy", str(REFERENCE / "format_2/tiny-whisper"))
    seeded_speaker_encoder.unlink()
    write_self_contained(tmp_path / "copy", tmp_path / "again")
    model = emojax.load(tmp_path / "again", transcripts="corpus")
    assert list_speakers(model.timeline(call_path, speakers=2).turns) == SPEAKERS
    assert "Resemblyzer==0.1.4 (sha256:" in (tmp_path / "again" / "README.md").read_text()


@pytest.mark.slow
@pytest.mark.usefixtures("published_speaker_encoder")
def test_published_encoder_separates_fast_speakers(model, call_path):
    assert list_speakers(model.timeline(call_path).turns) == SPEAKERS
