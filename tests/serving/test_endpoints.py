"""Successful requests, compared with the Python API and the command line."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from emojax import Utterance
from emojax.__main__ import main
from emojax.storage.cache import get_cache_directory
from tests.inference.timeline.synthetic_calls import construct_fast_call
from tests.runs import parse_probabilities, read_rows, write_rows
from tests.serving.servers import (
    assert_error_response,
    block_model,
    get_probability_rows,
    make_audio_parts,
    start_ready_server,
    wait_until,
)
from tests.tones import write_wav

DIALOGUE = ["We won the final!", "Oh no, that is awful.", "...", "Why would you do that? 😡"]


def get_prediction_rows(predictions):
    return get_probability_rows(map(vars, predictions))


def predict_with_cli(run, tmp_path, *arguments):
    main(["predict", f"--model={run.workdir}", f"--output={tmp_path / 'out.csv'}", *map(str, arguments)])
    return parse_probabilities(read_rows(tmp_path / "out.csv"))


def assert_all_close(first, *others):
    for other in others:
        np.testing.assert_allclose(first, other, atol=1e-6, rtol=0)


@pytest.mark.parametrize("prior", [None, "training"])
def test_predict_matches_python_and_cli(text_run, text_model, text_server, tmp_path, prior):
    turns = text_server.post("/predict", json={"turns": DIALOGUE, "prior": prior}).json()["turns"]
    expected = text_model.predict(DIALOGUE, prior)
    flags = [f"--text={text}" for text in DIALOGUE] + [f"--prior={prior}"] * bool(prior)
    assert_all_close(
        get_probability_rows(turns), get_prediction_rows(expected), predict_with_cli(text_run, tmp_path, *flags)
    )
    assert [(turn["text"], turn["label"]) for turn in turns] == list(
        zip(DIALOGUE, (prediction.label for prediction in expected), strict=True)
    )
    assert list(turns[0]["probabilities"]) == list(text_model.classes)


def test_predict_marks_truncated_turn(text_server):
    turns = text_server.post("/predict", json={"turns": ["so " * 50, "so " * 51]}).json()["turns"]
    assert [turn["cut"] for turn in turns] == [False, True]


def test_predict_returns_no_label_for_blank_text(text_server):
    turns = text_server.post("/predict", json={"turns": ["", "We won!", " \n"]}).json()["turns"]
    assert [(turn["label"], turn["probabilities"], turn["note"]) for turn in turns[::2]] == [("", {}, "no text")] * 2
    assert turns[1]["label"]


def test_chat_is_parsed_into_speakers_and_messages(text_model, text_server):
    chat = (
        "12/05/2024, 18:01 - Messages are end-to-end encrypted.\r\n"
        "12/05/2024, 18:02 - Ann Lee: We won the final!\r\n"
        "12/05/2024, 18:04 - +44 7700 900123: Oh no.\r\nHonestly: I hate it\r\n"
    )
    texts = ["We won the final!", "Oh no.\nHonestly: I hate it"]
    response = text_server.post("/chat", json={"text": chat, "prior": "training"}).json()
    assert [turn["speaker"] for turn in response["turns"]] == ["Ann Lee", "+44 7700 900123"]
    assert [turn["text"] for turn in response["turns"]] == texts
    assert_all_close(
        get_probability_rows(response["turns"]), get_prediction_rows(text_model.predict(texts, "training"))
    )
    assert "Skipped 1 line" in response["warnings"][0]
    assert text_server.post("/chat", json={"text": " \n"}).json() == {"turns": [], "warnings": []}
    assert "51 turns" in assert_error_response(text_server.post("/chat", json={"text": "oh no.\n" * 51}), 413)


@pytest.mark.parametrize("line_ending", ["\n", "\r\n", "\r"])
def test_chat_line_limit_counts_every_line_ending(text_server, line_ending):
    assert text_server.post("/chat", json={"text": line_ending * 499 + "Hello."}).ok
    assert "limit of 500" in assert_error_response(
        text_server.post("/chat", json={"text": line_ending * 500 + "Hello."}), 413
    )


def test_clips_matches_python_and_cli(fusion_run, fusion_model, fusion_server, tones, tmp_path):
    paths, texts = [tones.with_name(f"5-{take}.wav") for take in range(3)], ["an awful day", "", "so lovely"]
    weights = dict(zip(fusion_model.classes, (1, 2, 3, 4), strict=True))
    response = fusion_server.post(
        "/clips", files=make_audio_parts(*paths), data={"text": texts, "prior": json.dumps(weights)}
    )
    expected = fusion_model.predict(map(Utterance, texts, paths), weights)
    manifest = write_rows(
        tmp_path / "in.csv", [{"audio": path, "text": text} for path, text in zip(paths, texts, strict=True)]
    )
    prior = ",".join(f"{name}={weight}" for name, weight in weights.items())
    cli_rows = predict_with_cli(fusion_run, tmp_path, manifest, "--transcripts=corpus", f"--prior={prior}")
    assert_all_close(get_probability_rows(response.json()["turns"]), get_prediction_rows(expected), cli_rows)
    assert [turn["note"] for turn in response.json()["turns"]] == ["", "no transcript", ""]


def test_timeline_matches_python_and_cli(
    fusion_run, fusion_model, fusion_server, recording_files, tmp_path, upload_directory
):
    audio, subtitles = recording_files
    files = [*make_audio_parts(audio), ("turns", (subtitles.name.upper(), subtitles.read_bytes()))]
    response = fusion_server.post("/timeline", files=files, data={"min_confidence": 0.5}).json()
    expected = fusion_model.timeline(audio, turns=subtitles, min_confidence=0.5).as_json()
    cli_rows = predict_with_cli(
        fusion_run, tmp_path, audio, "--timeline", f"--turns={subtitles}", "--transcripts=corpus"
    )
    assert len(response["turns"]) == 3
    assert_all_close(get_probability_rows(response["turns"]), get_probability_rows(expected["turns"]), cli_rows)
    for turn in (*response["turns"], *expected["turns"]):
        del turn["probabilities"]
    assert response == expected | {"warnings": []}
    assert not list(upload_directory.iterdir())


def test_timeline_separates_given_number_of_speakers(fusion_server, tmp_path, seeded_speaker_encoder):
    files = make_audio_parts(write_wav(tmp_path / "call.wav", construct_fast_call([3, 8])[0]))
    for count in 1, 2:
        turns = fusion_server.post("/timeline", files=files, data={"speakers": count}).json()["turns"]
        assert (turns[0]["speaker"], turns[-1]["speaker"]) == ("speaker 1", f"speaker {count}")
    for data in {"speakers": 0}, {"speakers": "two"}, {"speakers": 2, "channels": True}:
        response = fusion_server.post("/timeline", files=files, data=data)
        assert (response.status_code, "speakers" in response.json()["error"]) == (422, True)


def test_missing_speaker_encoder_does_not_reveal_the_cache_path(fusion_server, recording_files):
    for data in {}, {"speakers": 2}:
        response = fusion_server.post("/timeline", files=make_audio_parts(recording_files[0]), data=data)
        assert "resemblyzer.pt" in response.text
        assert str(get_cache_directory()) not in response.text


def test_predict_many_keeps_dialogues_independent(text_model, text_server):
    dialogues = [DIALOGUE[:2], [], [{"text": DIALOGUE[1], "speaker": "Bo"}]]
    with block_model() as blocked_model:
        blocked_model.release.set()
        response = text_server.post("/predict-many", json={"dialogues": dialogues}).json()["dialogues"]
    assert [turn.speaker for turn in blocked_model.calls[0]] == [None, None, "Bo"]
    for actual, dialogue in zip(response, [DIALOGUE[:2], [], DIALOGUE[1:2]], strict=True):
        assert_all_close(get_probability_rows(actual), get_prediction_rows(text_model.predict(dialogue)))


def test_batched_requests_do_not_share_context(text_model):
    dialogues = [[text] for text in DIALOGUE]
    expected = [get_prediction_rows(predictions) for predictions in text_model.predict_many(dialogues)]
    assert not np.allclose(np.concatenate(expected), get_prediction_rows(text_model.predict(DIALOGUE)), atol=1e-4)
    with (
        start_ready_server(text_model, queue=4) as server,
        ThreadPoolExecutor(4) as pool,
        block_model() as blocked_model,
    ):
        responses = [pool.submit(server.post, "/predict", json={"turns": dialogues[0]})]
        wait_until(lambda: blocked_model.calls)
        responses += [pool.submit(server.post, "/predict", json={"turns": turns}) for turns in dialogues[1:]]
        wait_until(lambda: server.count_queued_jobs() == 3)
        assert server.get("/health").ok
        rejected = server.post("/predict", json={"turns": ["One too many."]})
        assert "busy with 4 requests" in assert_error_response(rejected, 503)
        assert rejected.headers["Retry-After"] == "1"
        blocked_model.release.set()
        wait_until(lambda: all(response.done() for response in responses))
    assert list(map(len, blocked_model.calls)) == [1, 3]
    assert_all_close([get_probability_rows(response.result().json()["turns"]) for response in responses], expected)


def test_request_options_override_server_defaults(text_model):
    weights = dict.fromkeys(text_model.classes, 1.0) | {text_model.classes[0]: 9.0}
    with start_ready_server(text_model, {"prior": weights, "min_confidence": 1.0}) as server:
        default = server.post("/predict", json={"turns": DIALOGUE}).json()["turns"]
        overridden = server.post("/predict", json={"turns": DIALOGUE, "prior": "equal", "min_confidence": 0}).json()[
            "turns"
        ]
        assert server.get("/model").json()["prior"] == weights
    assert_all_close(get_probability_rows(default), get_prediction_rows(text_model.predict(DIALOGUE, weights)))
    assert_all_close(get_probability_rows(overridden), get_prediction_rows(text_model.predict(DIALOGUE, "equal")))
    assert ({turn["abstained"] for turn in default}, {turn["abstained"] for turn in overridden}) == ({True}, {False})


def test_clips_marks_silence_as_no_speech(fusion_server, tmp_path):
    files = make_audio_parts(write_wav(tmp_path / "none.wav", []), write_wav(tmp_path / "still.wav", np.zeros(8000)))
    turns = fusion_server.post("/clips", files=files).json()["turns"]
    assert [(turn["label"], turn["note"]) for turn in turns] == [("", "no speech")] * 2


def test_model_endpoint_describes_model_and_limits(text_model, text_server, fusion_server):
    text, fusion = text_server.get("/model").json(), fusion_server.get("/model").json()
    assert text["classes"] == list(text_model.classes)
    assert (text["reads"], text["accepts"], text["limits"]["turns"]) == (["context", "text"], ["text"], 50)
    assert (fusion["reads"], fusion["accepts"]) == (["audio", "text"], ["text", "clips", "recordings"])


def test_openapi_describes_all_bodies_and_errors(text_server):
    paths = text_server.get("/openapi.json").json()["paths"]
    posts = {path: item["post"] for path, item in paths.items() if "post" in item}
    assert {path: list(post["requestBody"]["content"]) for path, post in posts.items()} == {
        **{path: ["application/json"] for path in ("/predict", "/predict-many", "/chat")},
        **{path: ["multipart/form-data"] for path in ("/clips", "/timeline")},
    }
    for post in posts.values():
        schemas = {
            status: item["content"]["application/json"]["schema"]["$ref"] for status, item in post["responses"].items()
        }
        assert not schemas.pop("200").endswith("Refusal")
        assert schemas == dict.fromkeys(
            ["400", "403", "408", "413", "415", "422", "503"], "#/components/schemas/Refusal"
        )
    for path in ("/docs", "/redoc"):
        assert_error_response(text_server.get(path), 404)


def test_timeline_selects_rttm_rows_and_returns_warnings(fusion_server, recording_files, caplog):
    def post_timeline(*recordings):
        lines = [f"SPEAKER {name} 1 0 1 <NA> <NA> of-{name} <NA> <NA>\n" for name in recordings]
        return fusion_server.post(
            "/timeline", files=[*make_audio_parts(recording_files[0]), ("turns", ("a.rttm", "".join(lines)))]
        ).json()

    assert [turn["speaker"] for turn in post_timeline("other", "call")["turns"]] == ["of-call"]
    assert post_timeline("secret")["warnings"] == ["a.rttm calls its recording secret. Taking that for call.wav."]
    assert "secret" not in caplog.text
