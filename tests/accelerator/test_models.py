"""Whole models on the accelerator kernels: training, prediction, the encoders, and resuming."""

import re

import jax
import numpy as np
import pytest

import emojax
from emojax.encoders.bert.embedding import BertEmbedder
from emojax.encoders.checkpoints.hub import open_model
from emojax.encoders.deepmoji import DeepMojiEncoder
from emojax.encoders.deepmoji import model as deepmoji
from emojax.encoders.frozen import pack_batches
from emojax.encoders.whisper import load_whisper
from emojax.encoders.whisper.embedding import WhisperEmbedder
from emojax.nn.kernel_path import use_kernel_path
from emojax.runtime.compilation import jit_with_options
from emojax.training.dispatch import Dispatcher
from emojax.training.step import compile_step
from tests.encoders.seeded_bert import TEXTS
from tests.encoders.seeded_features import write_deepmoji
from tests.encoders.seeded_whisper import make_modulated_tone, write_whisper
from tests.runs import format_override_flags, have_equal_weights, read_sample_rows, run_in_subprocess
from tests.training.tiny_models import MODELS, get_first_request, write_tiny_settings

pytestmark = pytest.mark.slow
PATHS = "accelerator", "cpu"


@pytest.fixture(scope="module")
def settings(tmp_path_factory, tones):
    return write_tiny_settings(tmp_path_factory.mktemp("models"), tones)


@pytest.mark.parametrize("model", [*MODELS, "causal dialogue"])
def test_train_step_metrics_match_across_kernel_paths(settings, tmp_path, model):
    name, step_metrics = model.split()[-1], []
    overrides = settings[name] | {"train.learning_rate": 1e-3} | ({"model.context": "past"} if name != model else {})
    for path in PATHS:
        with use_kernel_path(path):
            request = get_first_request(name, overrides, tmp_path / path)
            step_metrics.append(Dispatcher()([request._replace(steps=range(4))])[0].step_metrics)
    np.testing.assert_allclose(*step_metrics, rtol=2e-4)


@pytest.mark.parametrize("model", MODELS)
def test_train_step_has_static_loops_and_scatters_only_into_embeddings(settings, tmp_path, model):
    with use_kernel_path("accelerator"):
        request = get_first_request(model, settings[model], tmp_path)
        traced = compile_step(request.train_step).trace(
            request.frozen_params, request.state, *request.batches[0], request.get_learning_rate(0)
        )
        programs = [traced.lower(lowering_platforms=(platform,)).as_text() for platform in ("cuda", "tpu")]
    # `while` is JAX's loop with a data-dependent trip count, and `scan` its static one.
    assert not re.search(r"\b(while|cond)\[", str(traced.jaxpr))
    scan_count = {"cad": 4, "higru": 4, "speech_lstm": 8, "conversation": 2}.get(model, 0)
    assert len(re.findall(r"\bscan\[", str(traced.jaxpr))) == scan_count
    table_count = sum("tables" in name for name in request.state.params)
    assert [program.count('"stablehlo.scatter"') for program in programs] == [table_count] * 2


def test_predict_matches_across_kernel_paths(text_run):
    texts, probabilities = [row["text"] for row in read_sample_rows()], []
    for path in PATHS:
        with use_kernel_path(path):
            model = emojax.load(text_run.model_dir)
            predictions = [prediction for count in (3, 100) for prediction in model.predict(texts[:count])]
        probabilities.append([list(prediction.probabilities.values()) for prediction in predictions])
    np.testing.assert_allclose(*probabilities, atol=1e-4)


def test_bert_embedder_matches_across_kernel_paths(tiny_roberta):
    states = []
    for path in PATHS:
        with use_kernel_path(path):
            states.append(np.concatenate(list(BertEmbedder(open_model(str(tiny_roberta))).embed(TEXTS * 9))))
    np.testing.assert_allclose(*states, atol=1e-4)


def test_deepmoji_matches_across_kernel_paths_without_scattered_reductions(tmp_path):
    encoder, texts = DeepMojiEncoder(write_deepmoji(tmp_path, size=32), 32), [[3, 9, 31], [], [7], [*range(1, 30)]]
    features, has_scattered_sums = [], []
    for path in PATHS:
        with use_kernel_path(path):
            features.append(list(encoder.embed(texts)))
            has_scattered_sums.append(
                "scatter-add"
                in str(
                    jax.make_jaxpr(deepmoji._compute_features)(
                        encoder._params, np.zeros(64, int), next(pack_batches(texts))[1]
                    )
                )
            )
    np.testing.assert_allclose(*features, atol=1e-5)
    assert has_scattered_sums == [False, True]


def test_jit_with_options_reads_compiler_options_at_first_call(monkeypatch):
    negate = jit_with_options(lambda x: -x)
    monkeypatch.setattr("emojax.runtime.compilation.get_compiler_options", lambda: {"unknown_option": 1})
    with pytest.raises(jax.errors.JaxRuntimeError, match="unknown_option"):
        negate(1.0)


def test_whisper_matches_across_kernel_paths(tmp_path):
    directory, states, texts = str(write_whisper(tmp_path / "whisper")), [], []
    clips = [
        make_modulated_tone(seconds, seed)
        for seed, seconds in enumerate([0, 0.31, 2, 4.9, 1, 3, 0.5, 2.5, 4, 1.5, 3.5])
    ]
    for path in PATHS:
        with use_kernel_path(path):
            states.append(np.concatenate(list(WhisperEmbedder(open_model(directory), [1, 2], stride=4).embed(clips))))
            texts.append(load_whisper(directory).transcribe(clips))
    np.testing.assert_allclose(*states, atol=5e-4)
    assert texts[0] == texts[1]


needs_gpu = pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")


@pytest.mark.parametrize("model", ["cad", pytest.param("dialogue", marks=needs_gpu)])
def test_resume_in_new_process_is_bit_identical(settings, tmp_path, model, monkeypatch):
    """Each process has its own cache, and so compiles its own programs."""
    overrides = settings[model] | {"train.epochs": 2, "train.checkpoint_seconds": 0}
    overrides |= {"train.precision": "bfloat16"} if model == "dialogue" else {}
    monkeypatch.setenv("EMOJAX_KERNELS", "accelerator")

    def train(name):
        arguments = f"--config={model}", f"--workdir={tmp_path / name}", *format_override_flags(overrides)
        return run_in_subprocess("train", *arguments, EMOJAX_CACHE_DIR=str(tmp_path / f"{name}_cache"))

    class Interrupt(BaseException):
        pass

    def run_until_interrupt(self, requests, run=Dispatcher.__call__):
        if requests[0].steps.start >= requests[0].batches.steps_per_epoch:
            raise Interrupt
        return run(self, requests)

    monkeypatch.setattr(Dispatcher, "__call__", run_until_interrupt)
    with use_kernel_path("accelerator"), pytest.raises(Interrupt):
        emojax.train_model(model, tmp_path / "resumed", overrides)
    assert "Resuming from step" in train("resumed").stderr
    train("uninterrupted")
    assert have_equal_weights(tmp_path / "resumed", tmp_path / "uninterrupted")
