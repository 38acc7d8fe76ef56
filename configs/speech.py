"""Our best model for single clips: Whisper's encoder, frozen, with a learned mix of layers and attentive pooling.

python -m emojax.train --config=configs/speech.py                               the bundled sample
python -m emojax.train --config=configs/speech.py --config.data.path=clips.csv  your own data
python -m emojax.study --config=configs/speech.py:ravdess                       every fold and seed

Variants: iemocap, msp_improv, meld, ravdess, emodb, nemo, crema_d, tess.
`model.inputs=audio+text` fuses the transcript in.
Measured scores are in docs/benchmarks.md.
"""

from ml_collections import ConfigDict

from emojax.config.presets import voice_config
from emojax.config.schema import SpeechSettings


def get_config(corpus: str = "") -> ConfigDict:
    return voice_config(SpeechSettings(), corpus)
