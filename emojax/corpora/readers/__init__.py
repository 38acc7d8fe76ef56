"""Readers of published corpora. To add a corpus, define a `PublishedCorpus` in a new module and list it here."""

from emojax.corpora.readers.crema_d import CREMA_D
from emojax.corpora.readers.dailydialog import DAILYDIALOG
from emojax.corpora.readers.emodb import EMODB
from emojax.corpora.readers.emorynlp import EMORYNLP
from emojax.corpora.readers.emotionlines import EMOTIONPUSH, FRIENDS
from emojax.corpora.readers.iemocap import IEMOCAP
from emojax.corpora.readers.meld import MELD
from emojax.corpora.readers.meld_clips import MELD_CLIPS
from emojax.corpora.readers.msp_improv import MSP_IMPROV
from emojax.corpora.readers.nemo import NEMO
from emojax.corpora.readers.ravdess import RAVDESS
from emojax.corpora.readers.tess import TESS

_TEXT_CORPORA = (FRIENDS, EMOTIONPUSH, MELD, EMORYNLP, DAILYDIALOG)
_SPEECH_CORPORA = (IEMOCAP, MSP_IMPROV, RAVDESS, EMODB, NEMO, CREMA_D, TESS, MELD_CLIPS)
CORPORA = {corpus.name: corpus for corpus in (*_TEXT_CORPORA, *_SPEECH_CORPORA)}
