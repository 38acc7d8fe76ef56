"""One process of a real cluster. It extracts or transcribes in small batches, and prints the device of each batch.

Arguments: the task, the directory of weights and clips and, for a cluster, its address, its size and this host's index.
"""

import json
import sys
from functools import partial
from pathlib import Path

import jax

from emojax.config.schema import CADSettings, FeatureSettings
from emojax.corpora import Utterance
from emojax.encoders.checkpoints.hub import open_model
from emojax.encoders.whisper import Whisper
from emojax.features.extraction import extract_to_shards
from emojax.features.selection import create_transcriber
from emojax.features.speech.speech_states import SpeechStates
from emojax.features.stream import StreamContext
from emojax.features.text.deepmoji import DeepMoji
from emojax.features.text.elmo import Elmo
from emojax.features.text.text_states import TextStates
from emojax.features.transcripts import whisper
from emojax.features.transcripts.whisper import LocalWhisper
from emojax.runtime.cluster import join_cluster
from emojax.runtime.process_group import get_process_group


def get_device_index(encoder):
    """The index of the local device that holds all the weights of `encoder`."""
    # `compile_encoder` binds the weights as arguments of a partial.
    leaves = jax.tree.leaves([value.args if isinstance(value, partial) else value for value in vars(encoder).values()])
    (device,) = {device for leaf in leaves if isinstance(leaf, jax.Array) for device in leaf.devices()}
    assert device == (jax.default_device.value or device)
    return jax.local_devices().index(device)


def record_extractions(calls, stream):
    extract = stream.extract

    def record_call(turns):
        calls.append([stream.name, turns[0].id, get_device_index(stream._encoder())])
        return extract(turns)

    stream.extract, stream.per_shard = record_call, 2
    return stream


def extract_features(directory, turns, calls):
    settings = FeatureSettings(elmo=str(directory / "elmo"), deepmoji=str(directory / "deepmoji"), detect_speech=False)
    speech = SpeechStates(settings, open_model(str(directory / "whisper")), 0)
    text = TextStates(settings, open_model(str(directory / "roberta")))
    context = StreamContext(settings, CADSettings())
    streams = [
        record_extractions(calls, stream) for stream in (speech, text, *Elmo.create(context), *DeepMoji.create(context))
    ]
    records = extract_to_shards(streams, turns, get_process_group()).records
    return {name: [record["values"].tobytes().hex() for record in shards] for name, shards in records.items()}


def transcribe_turns(directory, turns, calls):
    transcribe = Whisper.transcribe

    def record_call(model, clips, language):
        calls.extend(["whisper", len(clip), get_device_index(model)] for clip in clips)
        return transcribe(model, clips, language)

    Whisper.transcribe = record_call
    whisper.contains_speech = lambda clip: True  # The clips are tones.
    if get_process_group().count > 1:  # In a single process, all clips share one batch.
        LocalWhisper.batch_size = 2
    settings = FeatureSettings(transcripts="whisper", whisper=str(directory / "whisper"))
    result = create_transcriber(settings)(turns, get_process_group())
    return {"texts": [turn.text for turn in result.turns], "failed": result.failed, "recogniser": result.recogniser}


if __name__ == "__main__":
    task, directory, *cluster = sys.argv[1:]
    if cluster:
        jax.config.update("jax_cpu_collectives_implementation", None)  # So any collective would fail.
        join_cluster(cluster[0], *map(int, cluster[1:]))
    clips = sorted(Path(directory).glob("*.wav"))
    turns, calls = [Utterance("oh no " * (index + 1), clip, id=clip.stem) for index, clip in enumerate(clips)], []
    result = {"extract": extract_features, "transcribe": transcribe_turns}[task](Path(directory), turns, calls)
    print(json.dumps({"result": result, "calls": calls}))
