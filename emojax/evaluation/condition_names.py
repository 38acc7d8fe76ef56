"""The recording conditions of `evaluate --conditions`, and their parameters. `--help` imports this, and no NumPy."""

JOINED_CLIP_COUNT = 4
PADDING_SECONDS = 5, 3
HISS_DECIBELS = 30
NOISE_SNR_DECIBELS = 10
RT60_SECONDS = 0.5

JOINED, NOISE, NON_SPEECH = "joined", "noise", "non_speech"
CONDITIONS = {
    JOINED: f"{JOINED_CLIP_COUNT} clips of one speaker and label as one turn, without context",
    "padded": f"{PADDING_SECONDS[0]} s of hiss before and {PADDING_SECONDS[1]} s after, at {HISS_DECIBELS} dB SNR",
    NOISE: f"background noise at {NOISE_SNR_DECIBELS} dB SNR",
    "reverberation": f"a room with an RT60 of {RT60_SECONDS} s",
    "telephone": "300 to 3,400 Hz in 8 kHz mu-law",
    NON_SPEECH: "noise and tones with no speech",
}
"""The description of each condition, by name."""
