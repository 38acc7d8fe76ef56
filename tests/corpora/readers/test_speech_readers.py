"""Readers of speech corpora, on synthetic directories in each publisher's layout. Clips are empty files."""

from pathlib import Path

import pytest

from emojax import paths
from emojax.corpora import Utterance, make_folds, read_corpus, read_turns
from emojax.errors import UserError

APPLE_DOUBLE = b"\x00\x05\x16\x07\xff\xfe"


def write_files(directory, files):
    for name, content in (files if isinstance(files, dict) else dict.fromkeys(files, b"")).items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(directory)


def get_fields(corpus, *names):
    return [tuple(getattr(turn, name) for name in names) for turn in corpus.turns]


def make_iemocap_files(dialogue="Ses09F_impro01", newline="\n"):
    labels = f"""% [START_TIME - END_TIME] TURN_NAME EMOTION [V, A, D]

[6.2900 - 8.2300]\t{dialogue}_F000\tneu\t[2.5000, 2.0000, 2.5000]
C-E2:\tNeutral;\t()
C-F1:\tNeutral;\t(a [bracketed] comment)
A-E3:\tval 3; act 2; dom  ;\t()

[100.5000 - 102.0000]\t{dialogue}_F001\txxx\t[2.0000, 3.0000, 3.0000]

[9.0000 - 11.0000]\t{dialogue}_M000\tfru\t[2.0000, 3.0000, 3.0000]

[12.3400 - 15.6700]\t{dialogue}_M003\texc\t[4.0000, 3.5000, 3.0000]
C-E1:\tExcited; Happiness;\t()
"""
    transcript = f"""{dialogue}_F000\xa0[006.2900-008.2300]: Look: it's late.
M: Hmm.
{dialogue}_FXX0 [008.0000-009.0000]: Well.
{dialogue}_M000 [009.0000-011.0000]: [BREATHING]
{dialogue}_M003 [012.3400-015.6700]: We found the keys [LAUGHTER] at last.
"""
    session = f"IEMOCAP_full_release/Session{dialogue[4]}"
    return {
        f"{session}/dialog/EmoEvaluation/{dialogue}.txt": labels.replace("\n", newline),
        f"{session}/dialog/EmoEvaluation/._{dialogue}.txt": APPLE_DOUBLE,
        f"{session}/dialog/EmoEvaluation/Categorical/{dialogue}.txt": "[not a summary]",
        f"{session}/dialog/transcriptions/{dialogue}.txt": transcript.replace("\n", newline),
        f"{session}/dialog/transcriptions/._{dialogue}.txt": APPLE_DOUBLE,
        f"{session}/dialog/wav/{dialogue}.wav": b"",
        f"{session}/sentences/wav/{dialogue}/._{dialogue}_M000.wav": APPLE_DOUBLE,
    } | {f"{session}/sentences/wav/{dialogue}/{dialogue}_{turn}.wav": b"" for turn in ("F000", "F001", "M003")}


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_iemocap_parses_labels_and_transcripts(tmp_path, newline):
    corpus = read_corpus("iemocap", write_files(tmp_path, make_iemocap_files(newline=newline)))
    assert get_fields(corpus, "speaker", "label", "text") == [
        ("Ses09_F", "neutral", "Look: it's late."),
        ("Ses09_M", "frustrated", ""),
        ("Ses09_M", "happy", "We found the keys at last."),
        ("Ses09_F", None, ""),
    ]
    clips = tmp_path / "IEMOCAP_full_release/Session9/sentences/wav/Ses09F_impro01"
    assert corpus.turns[2] == Utterance(
        "We found the keys at last.",
        clips / "Ses09F_impro01_M003.wav",
        "happy",
        id="Ses09F_impro01_M003",
        dialogue="Ses09F_impro01",
        speaker="Ses09_M",
        session="Ses09",
        valence=4.0,
        arousal=3.5,
        script="impro01",
    )
    assert corpus.turns[1].audio == clips / "Ses09F_impro01_M000.wav"
    assert corpus.notes[1:] == (
        "Found no clip for 1 turn: Ses09F_impro01_M000.",
        "Found no transcript for 1 turn: Ses09F_impro01_F001.",
        "This copy differs from the published corpus: it has 4 turns, not 10,039; "
        "angry, happy, neutral, sad have 2 turns, not 5,531.",
    )


def test_iemocap_groups_takes_by_script_and_folds_by_session(tmp_path):
    names = ["Ses07M_impro05a", "Ses08F_script01_1", "Ses09M_script01_1b"]
    for name in names:
        write_files(tmp_path, make_iemocap_files(name))
    corpus = read_corpus("iemocap", str(tmp_path))
    assert get_fields(corpus, "dialogue", "script")[::4] == [
        *zip(names, ["impro05", "script01", "script01"], strict=True)
    ]
    assert make_folds(corpus).description.startswith("leave one session out, 3 folds")


def test_corrupt_label_file_is_reported_by_line(tmp_path):
    files = {name: text and text[:100] for name, text in make_iemocap_files().items()}
    with pytest.raises(UserError, match="line 3: not in IEMOCAP's format"):
        read_corpus("iemocap", write_files(tmp_path, files))
    with pytest.raises(UserError, match="line 1: not in MSP-IMPROV's format"):
        read_corpus("msp_improv", write_files(tmp_path, {"Evalution.txt": "UTD-IMPROV-S21H-F09-S-FM02.avi; N"}))


def make_msp_improv_files(labels="Evalution.txt", audio="", angry=1.8, sad=4.0):
    text = f"""UTD-IMPROV-S21H-F09-S-FM02.avi; N; A:3.200000; V:2.800000; D:3.000000 ; N:4.000000;
abc123-p1; Neutral; Neutral,Happy; A:3.000000; V:3.000000; D:NaN; N:4.000000;
abc123-p1; Neutral; Neutral,Happy; A:3.000000; V:3.000000; D:NaN; N:4.000000;

UTD-IMPROV-S21H-M09-P-MF01.avi; X; A:NaN; V:NaN; D:NaN ; N:NaN;

UTD-IMPROV-S22A-F08-R-FF01.avi; A; A:{angry}; V:1.000000; D:NaN ; N:4.000000;
UTD-IMPROV-S22A-F08-T-FM01.avi; S; A:{sad}; V:2.000000; D:3.000000 ; N:4.000000;
UTD-IMPROV-S22S-M08-T-MF01.avi; O; A:3.000000; V:2.000000; D:3.000000 ; N:4.000000;
"""
    names = [line[4:].partition(".")[0] for line in text.split("\n") if line.startswith("UTD")]
    clips = {f"{audio}session{name[14]}/{name[7:11]}/{name[16]}/MSP-{name}.wav": b"" for name in names}
    return clips | {labels: text.replace("\n", "\r\n"), "Text/MSP-IMPROV-S21H-F09-S-FM02.txt": "It is\nhere. "}


@pytest.mark.parametrize("layout", [("Evalution.txt", ""), ("Evaluation.txt", "Audio/")])
def test_msp_improv_parses_labels_and_inverts_arousal(tmp_path, layout):
    corpus = read_corpus("msp_improv", write_files(tmp_path, make_msp_improv_files(*layout)))
    assert get_fields(corpus, "label", "speaker", "session", "script", "valence", "arousal", "text") == [
        ("neutral", "F09", "session9", "S21", 2.8, 2.8, "It is here."),
        (None, "M09", "session9", None, None, None, ""),
        ("angry", "F08", "session8", "S22", 1.0, 4.2, ""),
        ("sad", "F08", "session8", "S22", 2.0, 2.0, ""),
        ("other", "M08", "session8", "S22", 2.0, 3.0, ""),
    ]
    assert all(turn.audio.is_file() and turn.audio.stem == turn.id for turn in corpus.turns)
    assert "6 minus" in corpus.notes[0]
    assert "have 3 turns, not 7,798" in corpus.notes[1]


def test_msp_improv_preserves_ascending_arousal(tmp_path):
    corpus = read_corpus("msp_improv", write_files(tmp_path, make_msp_improv_files(angry=4.5, sad=2.5)))
    assert [turn.arousal for turn in corpus.turns[2:4]] == [4.5, 2.5]


def test_ravdess_skips_songs_and_duplicates(tmp_path):
    clips = ["Actor_01/03-01-02-01-02-01-01.wav", "Actor_12/03-01-08-02-01-02-12.flac"]
    extras = [f"again/{clips[0]}", "Actor_01/03-02-03-01-01-01-01.wav", "Actor_01/._03-01-03-01-01-01-01.wav"]
    corpus = read_corpus("ravdess", write_files(tmp_path, clips + extras))
    assert get_fields(corpus, "audio", "label", "speaker", "text") == [
        (tmp_path / clips[0], "calm", "Actor_01", "Dogs are sitting by the door"),
        (tmp_path / clips[1], "surprised", "Actor_12", "Kids are talking by the door"),
    ]
    assert [note[:20] for note in corpus.notes] == [
        "Skipped 1 audio file",
        "Skipped 1 file with ",
        "This copy differs fr",
    ]
    with pytest.raises(UserError, match="differ"):
        read_corpus("ravdess", write_files(tmp_path, {extras[0]: b"other"}))


def test_emodb_maps_german_label_letters(tmp_path):
    corpus = read_corpus("emodb", write_files(tmp_path, [f"wav/03a01{letter}a.wav" for letter in "AEFLNTW"]))
    assert [turn.label for turn in corpus.turns] == ["fearful", "disgust", "happy", "bored", "neutral", "sad", "angry"]
    assert set(get_fields(corpus, "speaker", "script", "text")) == {
        ("03", "a01", "Der Lappen liegt auf dem Eisschrank.")
    }
    assert len(corpus.notes) == 1
    (tmp_path / "wav/03a01La.wav").unlink()
    assert "no clip labelled bored" in read_corpus("emodb", str(tmp_path)).notes[0]


def test_tess_parses_file_names(tmp_path):
    names = ["OAF_Fear/OAF_food_fear.wav", "OAF_neutral/OA_bite_neutral.wav", "YAF_pleasant_surprised/YAF_bar_ps.wav"]
    assert get_fields(read_corpus("tess", write_files(tmp_path, names)), "speaker", "label", "text") == [
        ("OAF", "fearful", "Say the word food"),
        ("OAF", "neutral", "Say the word bite"),
        ("YAF", "surprised", "Say the word bar"),
    ]


def test_nemo_matches_table_rows_to_clips_of_any_format(tmp_path):
    names = ["EB0_anger_1.opus", "EB0_fear_2.opus", "EB0_fear_2.wav", "KS0_happiness_1.flac", "KS0_sadness_2.wav"]
    path = write_files(tmp_path, [f"samples/{name}" for name in names])
    with pytest.raises(UserError, match=r"lacks nemo's data\.tsv"):
        read_corpus("nemo", path)
    rows = [f"{Path(name).stem}.wav\tŻółw śpi {Path(name).stem[-1]} dni.\r\n" for name in names]
    corpus = read_corpus("nemo", write_files(tmp_path, {"data.tsv": "".join(["file_id\traw_text\r\n", *rows])}))
    assert get_fields(corpus, "audio", "speaker", "label", "script", "text") == [
        (tmp_path / "samples" / names[0], "EB0", "angry", "1", "Żółw śpi 1 dni."),
        (tmp_path / "samples" / names[2], "EB0", "fearful", "2", "Żółw śpi 2 dni."),
        (tmp_path / "samples" / names[3], "KS0", "happy", "1", "Żółw śpi 1 dni."),
        (tmp_path / "samples" / names[4], "KS0", "sad", "2", "Żółw śpi 2 dni."),
    ]


def test_crema_d_parses_wav_file_names(tmp_path):
    names = ["AudioWAV/1001_IEO_FEA_HI.wav", "AudioMP3/1001_IEO_FEA_HI.mp3", "AudioWAV/1040_ITH_SAD_X.wav"]
    corpus = read_corpus("crema_d", write_files(tmp_path, names))
    assert get_fields(corpus, "audio", "speaker", "label", "text") == [
        (tmp_path / names[0], "1001", "fearful", "It's eleven o'clock"),
        (tmp_path / names[2], "1040", "sad", "I think I have a doctor's appointment"),
    ]
    assert corpus.protocol == "kfold"


def test_meld_clips_matches_clips_to_turns(tmp_path):
    table = "Utterance,Speaker,Emotion,Dialogue_ID,Utterance_ID\nHi!,Ann,joy,0,0\nNo.,Bo,anger,{},{}\n"
    numbers = {"train": (125, 3), "dev": (110, 7), "test": (125, 3)}
    path = write_files(tmp_path, {f"{split}_sent_emo.csv": table.format(*pair) for split, pair in numbers.items()})
    with pytest.raises(UserError, match="lacks meld_clips's clips in train_splits/, dev_splits_complete/"):
        read_corpus("meld_clips", path)
    directories = ["train_splits", "dev_splits_complete", "output_repeated_splits_test"]
    clips = [f"MELD.Raw/{directory}/dia0_utt0.mp4" for directory in directories]
    missing_clip = f"MELD.Raw/{directories[2]}/dia125_utt3.mp4"
    write_files(tmp_path, [*clips, "MELD.Raw/train_splits/dia125_utt3.mp4", missing_clip.replace("dia", "._dia")])
    corpus = read_corpus("meld_clips", path)
    assert [turn.audio for turn in corpus.turns] == [tmp_path / clip for clip in [*clips, missing_clip]]
    assert [turn.label for turn in corpus.turns] == ["joy", "joy", "joy", "anger"]
    assert "Found no clip for 1 turn: test-dia125_utt3." in corpus.notes
    assert [turn.audio for turn in read_corpus("meld", path).turns] == [None] * 6


def test_meld_clips_names_overlong_test_clips(tmp_path):
    table = "Utterance,Speaker,Emotion,Dialogue_ID,Utterance_ID\nHi!,Ann,joy,38,4\nNo.,Bo,anger,220,0\n"
    write_files(tmp_path, {f"{split}_sent_emo.csv": table for split in ("train", "dev", "test")})
    directories = ["train_splits", "dev_splits_complete", "output_repeated_splits_test"]
    corpus = read_corpus("meld_clips", write_files(tmp_path, [f"{name}/dia38_utt4.mp4" for name in directories]))
    assert len(corpus.turns) == 6
    assert any(note.endswith("other turns: test-dia38_utt4, test-dia220_utt0.") for note in corpus.notes)


@pytest.mark.parametrize("name", ["iemocap", "msp_improv", "ravdess", "emodb", "nemo", "crema_d", "tess", "meld_clips"])
def test_missing_corpus_error_names_source(tmp_path, name):
    for path in ("", write_files(tmp_path, ["corpus.zip"])):
        with pytest.raises(UserError, match="Get it from http"):
            read_corpus(name, path)
    with pytest.raises(UserError, match="unpack the corpus"):
        read_corpus(name, str(tmp_path / "corpus.zip"))


def test_read_turns_reads_audio_directory_or_file(tmp_path, monkeypatch):
    write_files(tmp_path / "calls", ["b.WAV", "a/z.mp3", "a b.m4a", "notes.txt", "._b.wav", ".trash/c.wav"])
    (tmp_path / "calls/a/loop").symlink_to(tmp_path / "calls")
    monkeypatch.chdir(tmp_path)
    names = ["a/z.mp3", "a b.m4a", "b.WAV"]
    assert read_turns(Path("calls")).turns == tuple(Utterance(audio=tmp_path / "calls" / n, id=n) for n in names)
    assert read_turns(Path("calls/a/z.mp3")).turns == (Utterance(audio=tmp_path / "calls/a/z.mp3", id="z.mp3"),)


def test_speech_sample_reads_bundled_manifest(tmp_path, monkeypatch):
    write_files(tmp_path, {"data/speech_sample/clips.csv": "audio,label\na.ogg,joy\n"})
    monkeypatch.setattr(paths, "get_bundled_path", lambda relative: tmp_path / relative)
    corpus = read_corpus("speech_sample")
    assert (corpus.name, corpus.turns[0].audio) == ("speech_sample", tmp_path / "data/speech_sample/a.ogg")
