"""`speech.py` on whisper-large-v3-turbo's encoder. It is much slower to extract, so it has no augmentation.

python -m emojax.study --config=configs/speech_large.py:ravdess

Variants: those of speech.py. Measured scores are in docs/benchmarks.md.
"""

from ml_collections import ConfigDict

from emojax.config.loading import load_config

RECIPE = {
    "features.speech_encoder": "openai/whisper-large-v3-turbo",
    "features.speech_layers": (8, 10, 12, 14, 16, 18, 20, 22),
    "features.augment": (),
}


def get_config(corpus: str = "") -> ConfigDict:
    return ConfigDict(load_config(f"speech:{corpus}", RECIPE).model_dump(), type_safe=False)
