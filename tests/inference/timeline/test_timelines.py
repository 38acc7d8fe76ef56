import json
import re
import signal
import tempfile
from dataclasses import replace
from urllib.parse import unquote

import numpy as np
import pytest

import emojax
from emojax.__main__ import main
from emojax.features.audio import SAMPLE_RATE, container
from emojax.inference.timeline import (
    RecordingTooLongError,
    TimedTurn,
    Timeline,
    builder,
    detection,
    recording,
    timeline_of,
)
from tests.inference.timeline.synthetic_calls import synthesise_call, write_recording
from tests.runs import parse_probabilities, read_rows
from tests.tones import write_wav
from tests.videos import write_delayed_video

STARTS = (1, 4, 7.5)
SUBTITLES = """WEBVTT

00:04.000 --> 00:06.000
<v Bo>=such a lovely day

00:01.000 --> 00:04.500
<v Ann>what a awful idea

01:00.000 --> 01:02.000
<v Ann>a lovely day
"""


@pytest.fixture(scope="module")
def model(fusion_run):
    return emojax.load(fusion_run.model_dir, transcripts="corpus")


@pytest.fixture
def call_path(tmp_path):
    return write_recording(tmp_path / "call.wav", synthesise_call(STARTS)[0])


def assert_times(turns, expected):
    np.testing.assert_allclose([(turn.start, turn.end) for turn in turns], expected, atol=0.4)


def run_predict(run, *arguments):
    main(["predict", f"--model={run.model_dir}", "--transcripts=corpus", *map(str, arguments)])


def test_detected_turns_match_predictions_on_their_spans(model, call_path, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    timeline = timeline_of(model, call_path, prior="training", min_confidence=1)
    assert_times(timeline.turns, synthesise_call(STARTS)[1])
    spans = [emojax.Utterance(audio=call_path, start=turn.start, end=turn.end) for turn in timeline.turns]
    assert [turn.probabilities for turn in timeline.turns] == [
        prediction.probabilities for prediction in model.predict(spans, "training")
    ]
    assert (timeline.seconds, timeline.turns[0].abstained) == (10, True)
    assert list(tmp_path.iterdir()) == [call_path]


def test_sigterm_removes_decoded_recording(fusion_run, call_path, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(detection, "detect_voice_activity", lambda _: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        run_predict(fusion_run, call_path, "--timeline")
    assert list(tmp_path.iterdir()) == [call_path]


def test_unwritable_output_fails_before_loading_model(fusion_run, call_path, run_failing_command):
    command = "predict", "--model=nowhere", "--timeline", call_path
    assert "would be overwritten" in run_failing_command(*command, f"--output={fusion_run.workdir}/report.html")
    assert "call.wav is not a writable directory" in run_failing_command(
        *command, f"--output={call_path}/new/call.html"
    )


def test_quiet_speech_is_detected_among_hum_and_clicks(model, tmp_path):
    samples, times = synthesise_call(STARTS)
    samples = samples / 100 + 1e-4 * np.sin(2 * np.pi * 50 * np.arange(len(samples)) / SAMPLE_RATE)
    samples[[5000, 50_000, 110_000]] = 0.01
    assert_times(timeline_of(model, write_recording(tmp_path / "quiet.wav", samples)).turns, times)


@pytest.mark.parametrize(
    ("name", "options"), [("a.mp3", {"codec": "libmp3lame"}), ("a.webm", {"codec": "libopus", "live": "1"})]
)
def test_unindexed_file_is_decoded_at_most_once(model, tmp_path, monkeypatch, name, options):
    samples, times = synthesise_call(STARTS)
    path, decoded_paths, decode = write_recording(tmp_path / name, samples, **options), [], container.decode_frames
    monkeypatch.setattr(container, "decode_frames", lambda *args: decoded_paths.append(args[1]) or decode(*args))
    with pytest.raises(RecordingTooLongError, match="over 5 seconds"):
        timeline_of(model, path, longest_seconds=5)
    assert not decoded_paths
    assert_times(timeline_of(model, path, longest_seconds=10).turns, times)
    assert decoded_paths.count(path) == 1


def test_duration_limit_applies_despite_wrong_header(model, call_path, monkeypatch):
    monkeypatch.setattr(recording, "probe_duration", lambda *_: 1)
    with pytest.raises(RecordingTooLongError):
        timeline_of(model, call_path, longest_seconds=5)


@pytest.mark.parametrize(("crosstalk_gain", "delay"), [(0, 0), (0.15, 50), (0.03, 2400)])
def test_channels_are_separated_despite_overlap_and_crosstalk(model, tmp_path, crosstalk_gain, delay):
    (left, first), (right, second) = synthesise_call([0.5, 7]), synthesise_call([3.5, 7.8], first_phrase=1)
    path = write_recording(
        tmp_path / "two.wav",
        left + crosstalk_gain * np.roll(right, delay),
        right + crosstalk_gain * np.roll(left, delay),
    )
    turns = timeline_of(model, path, channels=True).turns
    assert [turn.speaker for turn in turns] == ["channel 0", "channel 1"] * 2
    assert_times(turns, sorted(first + second))
    (span_prediction,) = model.predict(
        [emojax.Utterance(audio=path, start=turns[3].start, end=turns[3].end, channel=1)]
    )
    assert turns[3].probabilities == pytest.approx(span_prediction.probabilities, abs=1e-5)


def test_mono_duplicate_and_opposite_phase_channels_are_detected(model, call_path, tmp_path, caplog):
    samples, times = synthesise_call(STARTS)
    with pytest.raises(emojax.UserError, match="one channel"):
        timeline_of(model, call_path, channels=True)
    with pytest.raises(emojax.UserError, match="same sound"):
        timeline_of(model, write_recording(tmp_path / "same.wav", samples, 0.9 * samples), channels=True)
    assert_times(timeline_of(model, write_recording(tmp_path / "opposed.wav", samples, -samples)).turns, times)
    assert "only the first is read" in caplog.text


@pytest.mark.parametrize("samples", [None, 0, 1, SAMPLE_RATE])
def test_silence_gives_empty_timeline_in_every_format(model, tmp_path, caplog, samples):
    path = tmp_path / "silence.wav"
    path.touch() if samples is None else write_wav(path, np.zeros(samples))
    timeline = timeline_of(model, path)
    assert (timeline.turns, timeline.seconds) == ((), (samples or 0) / SAMPLE_RATE)
    assert "No speech was found in silence.wav" in caplog.text
    for suffix, start in {"csv": "id,start,end,speaker,text,predicted,p_", "vtt": "WEBVTT", "html": "<!"}.items():
        timeline.save(tmp_path / f"out.{suffix}")
        assert (tmp_path / f"out.{suffix}").read_text().startswith(start)


def test_listed_turns_form_one_dialogue_sorted_by_start(text_run, call_path, tmp_path, monkeypatch):
    (subtitles := tmp_path / "call.vtt").write_text(SUBTITLES)
    model, texts = emojax.load(text_run.model_dir), ["what a awful idea", "=such a lovely day", "a lovely day"]
    turns = timeline_of(model, call_path, turns=subtitles).turns
    assert [(turn.speaker, turn.text) for turn in turns] == list(zip(["Ann", "Bo", "Ann"], texts, strict=True))
    assert [turn.probabilities for turn in turns] == [prediction.probabilities for prediction in model.predict(texts)]
    monkeypatch.setattr(builder, "MAX_TURNS", 2)
    last = timeline_of(model, call_path, turns=subtitles).turns[2]
    assert last.probabilities == pytest.approx(model.predict(texts[2:])[0].probabilities, abs=1e-6)


def test_turn_past_recording_end_gets_error_row(fusion_run, model, call_path, tmp_path, run_failing_command):
    (subtitles := tmp_path / "call.vtt").write_text(SUBTITLES)
    stderr = run_failing_command(
        "predict", f"--model={fusion_run.model_dir}", call_path, f"--turns={subtitles}", f"--output={tmp_path}/out.csv"
    )
    rows = read_rows(tmp_path / "out.csv")
    assert "call.wav#3: call.wav ends before" in stderr
    assert list(rows[0])[:6] == ["id", "start", "end", "speaker", "text", "predicted"]
    assert [(row["start"], bool(row["error"])) for row in rows] == [("1.0", False), ("4.0", False), ("60.0", True)]
    assert rows[1]["text"] == "'=such a lovely day"
    turns = timeline_of(model, call_path, turns=subtitles).turns[:2]
    np.testing.assert_allclose(
        parse_probabilities(rows[:2]), [list(prediction.probabilities.values()) for prediction in turns], atol=1e-7
    )


@pytest.mark.parametrize("run_name", ["text_run", "fusion_run"])
def test_overrunning_cue_is_clipped_and_reversed_cue_is_an_error(request, call_path, tmp_path, run_name):
    cues = "00:05.000 --> 00:02.000\nan awful idea\n\n00:08.000 --> 00:30.000\na lovely day\n"
    (subtitles := tmp_path / "call.vtt").write_text(f"WEBVTT\n\n{cues}")
    model = emojax.load(request.getfixturevalue(run_name).model_dir, transcripts="corpus")
    reversed_turn, last_turn = timeline_of(model, call_path, turns=subtitles).turns
    assert reversed_turn.label == ""
    assert "ends at 2 s, before its start at 5 s" in reversed_turn.error
    assert (last_turn.start, last_turn.end, last_turn.error) == (8, 10, "")
    assert last_turn.label in model.classes


def test_truncated_turn_is_marked_in_every_format(text_run, call_path, tmp_path):
    cues = f"00:01.000 --> 00:02.000\nWe won!\n\n00:03.000 --> 00:09.000\n{'so ' * 51}\n"
    (subtitles := tmp_path / "call.vtt").write_text(f"WEBVTT\n\n{cues}")
    timeline = timeline_of(emojax.load(text_run.model_dir), call_path, turns=subtitles)
    for suffix in ("csv", "jsonl", "vtt"):
        timeline.save(tmp_path / f"out.{suffix}")
    assert [row["cut"] for row in read_rows(tmp_path / "out.csv")] == ["False", "True"]
    assert [json.loads(line)["cut"] for line in (tmp_path / "out.jsonl").read_text().splitlines()] == [False, True]
    assert ["[cut]" in cue for cue in (tmp_path / "out.vtt").read_text().split("\n\n")[1:]] == [False, True]


def test_save_replaces_foreign_file_only_with_overwrite(tmp_path):
    timeline = Timeline(tmp_path / "call.wav", 1, ("joy",), (TimedTurn(0, 1, "", "Hi", "joy", {"joy": 1.0}, cut=True),))
    (path := tmp_path / "call.vtt").write_text(SUBTITLES)
    with pytest.raises(emojax.UserError, match="overwrite"):
        timeline.save(path)
    assert path.read_text() == SUBTITLES
    timeline.save(path, overwrite=True)
    timeline.save(path)
    assert "[joy]" in path.read_text()


def test_timeline_of_video_uses_container_clock(model, tmp_path):
    samples, times = synthesise_call(STARTS)
    path = write_delayed_video(tmp_path / "call.mkv", samples, "flac", audio_start=2)
    assert_times(timeline_of(model, path).turns, np.array(times) + 2)


def test_corrupt_recording_does_not_stop_directory(fusion_run, call_path, tmp_path):
    (tmp_path / "bad.wav").write_text("not audio")
    with pytest.raises(SystemExit, match="1"):
        run_predict(fusion_run, "--timeline", tmp_path, f"--output={tmp_path}/out.jsonl")
    rows = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert [(row["file"], "damaged" in row["error"]) for row in rows] == [
        (str(tmp_path / "bad.wav"), True),
        *[(str(call_path), False)] * 3,
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--timeline call.wav --output=out.txt", "must end in"),
        ("call.wav --output=out.txt", "must end in"),
        ("call.wav --output=out.html", "only --timeline"),
        ("--timeline call.wav call.wav --output=out.html", "shows one recording"),
        ("call.wav --output=out.rttm", "only --timeline"),
        ("--timeline call.wav call.wav --output=out.rttm", "cannot tell them apart"),
        ("--speakers=0 call.wav", "from 1 to 20, not 0"),
        ("--speakers=two call.wav", "invalid int value"),
        ("--speakers=2 --channels call.wav", "not allowed with"),
        ("--channels --text=Hello", "takes no --text"),
        ("--channels --turns=call.vtt call.wav", "not allowed with"),
        ("--turns=call.vtt call.wav --output=call.vtt", "would overwrite"),
        ("--turns=absent.rttm call.wav", "absent.rttm"),
        ("--timeline call.wav call.vtt", "go in --turns"),
        ("--timeline absent.wav", "absent.wav does not exist"),
    ],
)
def test_invalid_arguments_fail_before_loading_model(
    call_path, tmp_path, monkeypatch, run_failing_command, arguments, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "call.vtt").write_text(SUBTITLES)
    assert message in run_failing_command("predict", "--model=nowhere", *arguments.split())


def test_long_file_without_timeline_flag_logs_hint(call_path, tmp_path, run_failing_command):
    assert "--timeline" not in run_failing_command("predict", "--model=nowhere", tmp_path)
    write_wav(tmp_path / "long.wav", np.zeros(61 * SAMPLE_RATE))
    assert "long.wav lasts over a minute" in run_failing_command("predict", "--model=nowhere", tmp_path)


def test_page_escapes_text_and_links_recording_relatively(tmp_path):
    markup = '</script><!--<img src=x onerror="alert(1)">'
    turn = TimedTurn(0, 1, markup, markup, markup, {markup: 1.0})
    timeline = Timeline(tmp_path / "calls" / "<b>#1 100%?.wav", 2, (markup,), (turn,))
    timeline.save(tmp_path / "pages" / "out.HTML")
    page = (tmp_path / "pages" / "out.HTML").read_text()
    content = json.loads(re.search('type="application/json">(.*?)</script>', page)[1])
    assert content["timeline"] == timeline.as_json()
    assert unquote(content["audioUrl"]) == "../calls/<b>#1 100%?.wav"
    assert not set("#? ") & set(content["audioUrl"])
    assert not any(text in page for text in ("<img", "<b>", "<!--", str(tmp_path), "http:", "https:"))
    with pytest.raises(emojax.UserError, match="overwrite"):
        replace(timeline, recording=tmp_path / "pages" / "out.HTML").save(tmp_path / "pages" / "out.HTML")
