from collections import Counter
from dataclasses import replace

import pytest

from emojax.corpora import CORPORA, SPLITS, audit_leakage, group_dialogues, make_folds, read_corpus


@pytest.fixture
def read_real_corpus(real_data):
    def read_real_corpus(name, directory_name=None):
        path = real_data / (directory_name or CORPORA[name].directory_name)
        if not path.exists():
            pytest.skip(f"needs {path}")
        return read_corpus(name, str(path))

    return read_real_corpus


@pytest.mark.parametrize(
    ("name", "dialogues"),
    [
        ("friends", [720, 80, 200]),
        ("emotionpush", [720, 80, 200]),
        ("meld", [1038, 114, 280]),
        ("dailydialog", [11118, 1000, 1000]),
    ],
)
def test_dialogue_counts_match_publications(read_real_corpus, name, dialogues):
    corpus = read_real_corpus(name)
    actual = Counter(corpus.turns[group[0]].split for group in group_dialogues(corpus.turns))
    assert [actual[split] for split in SPLITS] == dialogues
    assert not any("differs" in note for note in corpus.notes)
    assert len({turn.id for turn in corpus.turns}) == len(corpus.turns)
    assert len({turn.dialogue for turn in corpus.turns}) == sum(dialogues)


def test_emorynlp_counts_match_edition(read_real_corpus):
    corpus = read_real_corpus("emorynlp")
    is_subset = any("subset" in note for note in corpus.notes)
    assert len(group_dialogues(corpus.turns)) == (827 if is_subset else 897)
    assert len({turn.id for turn in corpus.turns}) == (9489 if is_subset else 12606)


def test_friends_editions_have_equal_turns(read_real_corpus):
    turns = read_real_corpus("friends").turns
    assert read_real_corpus("friends", "emotionlines_2018_cp1252").turns == tuple(
        replace(turn, votes=()) for turn in turns
    )
    labels = Counter(turn.label for turn in turns if turn.split == "test")
    assert [labels[name] for name in ("anger", "joy", "sadness", "neutral")] == [161, 304, 85, 1287]


def test_audit_leakage_finds_repeated_emotionpush_dialogues(read_real_corpus):
    actual = {
        overlap.splits: overlap.count
        for overlap in audit_leakage(read_real_corpus("emotionpush").turns)
        if overlap.kind == "identical dialogues"
    }
    assert actual == {("train", "test"): 1, ("validation", "test"): 1}


def test_ravdess_has_expected_labels_and_folds(read_real_corpus):
    corpus = read_real_corpus("ravdess")
    assert not corpus.notes
    labels = Counter(turn.label for turn in corpus.turns)
    assert (labels.pop("neutral"), len(labels), set(labels.values())) == (96, 7, {192})
    turns = make_folds(corpus).split(0).turns
    assert Counter(turn.split for turn in turns) == {"train": 960, "validation": 240, "test": 240}
    assert [overlap.kind for overlap in audit_leakage(turns)] == ["fixed sentences"]


def test_audit_leakage_finds_repeated_ravdess_file(read_real_corpus):
    turns = [turn for turn in read_real_corpus("ravdess").turns if turn.speaker == "Actor_07"]
    by_repetition = [replace(turn, split="test" if turn.id.endswith("02-07") else "train") for turn in turns]
    actual = [overlap.examples for overlap in audit_leakage(by_repetition) if overlap.kind == "identical audio"]
    assert actual == [("03-01-03-01-02-02-07",)]


def test_emodb_has_expected_labels_and_folds(read_real_corpus):
    corpus = read_real_corpus("emodb")
    labels = Counter(turn.label for turn in corpus.turns)
    assert [labels[name] for name in ("angry", "neutral", "happy", "sad")] == [127, 79, 71, 62]
    assert len(make_folds(corpus)) == 10


def test_nemo_has_expected_labels_and_folds(read_real_corpus):
    corpus = read_real_corpus("nemo")
    assert not corpus.notes
    labels = Counter(turn.label for turn in corpus.turns)
    assert labels == {"angry": 749, "fearful": 736, "happy": 749, "neutral": 809, "sad": 769, "surprised": 669}
    folds = make_folds(corpus)
    assert len(folds) == 9
    assert [overlap.kind for overlap in audit_leakage(folds.split(0).turns)] == ["fixed sentences"]
