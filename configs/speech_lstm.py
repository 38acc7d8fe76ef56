"""The LSTMs of Sahu, Mitra, Seneviratne and Espy-Wilson (2019). Measured scores are in docs/benchmarks.md.

python -m emojax.train --config=configs/speech_lstm.py                               the bundled sample
python -m emojax.train --config=configs/speech_lstm.py --config.data.path=clips.csv  your own data
python -m emojax.study --config=configs/speech_lstm.py:ravdess                       every fold and seed

Variants: iemocap, msp_improv, meld, ravdess, emodb, nemo, crema_d, tess.
`model.inputs` is audio, text or audio+text.
"""

from ml_collections import ConfigDict

from emojax.config.presets import speech_config


def get_config(corpus: str = "") -> ConfigDict:
    return speech_config(corpus)
