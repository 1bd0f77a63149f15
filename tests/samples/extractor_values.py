"""Prints extractor_values.json. Run it where transformers and torch are installed."""

import json

import numpy as np

EXTRACTORS = [
    ("Wav2Vec2", {}),
    ("Wav2Vec2", {"do_normalize": False}),
    ("Whisper", {"chunk_length": 2}),
    ("Whisper", {"chunk_length": 1, "feature_size": 128}),
    ("AST", {"max_length": 200}),
    ("AST", {"max_length": 64, "num_mel_bins": 40, "do_normalize": False}),
]


def sound():
    """A second and a half at 16 kHz, in 16 bits: a rising tone, with an offset and some noise."""
    times = np.arange(24000)
    return np.int16(9000 * np.sin(times**2 / 20000) + 500 + times**2 % 401)


def summary(values):
    """The shape, and values from all over it."""
    places = np.linspace(0, values.size - 1, 24).astype(int)
    return [*values.shape, *(round(value, 4) for value in values.ravel()[places].tolist())]


if __name__ == "__main__":
    import transformers

    rows = []
    for name, settings in EXTRACTORS:
        extractor = getattr(transformers, f"{name}FeatureExtractor")(**settings)
        made = extractor(sound() / 32768, sampling_rate=16000, return_tensors="np")
        keys = json.loads(extractor.to_json_string())
        rows.append(json.dumps([keys, summary(made[extractor.model_input_names[0]])]))
    print("[\n" + ",\n".join(rows) + "\n]")
