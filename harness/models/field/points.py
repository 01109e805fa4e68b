"""Where each model is timed: the sizes that differ from its optimal ones. This needs no PyTorch."""

# The slowest to export come first.
POINTS: dict[str, dict[str, dict[str, int]]] = {
    "sd15": {"field": {}, "field-large": {"height": 128, "width": 120}},
    "llama1b": {
        "field": {},
        "field-long": {"past": 4000},
        "field-batch": {"batch": 8, "past": 1024},
        "field-prefill": {"past": 0, "seq": 2048},
    },
    "bert_large": {"field": {}, "field-padded": {"shortest": 16}},
    "whisper": {"field": {}},
    "dit": {"field": {}},
    "vae": {"field": {}},
    "segformer": {"field": {}},
    "wav2vec2": {"field": {}},
    "yolov8n": {"field": {}, "field-large": {"batch": 2, "height": 736, "width": 1280}},
    "convnext": {"field": {}},
    "efficientnet": {"field": {}},
    "resnet50": {"field": {}},
    "vocoder": {"field": {}},
    "retrieval": {"field": {}},
    "crnn": {"field": {}},
    "graph_net": {"field": {}},
    "predecoder": {"field": {}, "field-short": {"rounds": 13}},
    # Nothing has been tuned on these, but for regnet's grouped layers.
    "swin": {"field-untuned": {}},
    "t5": {"field-untuned": {}},
    "regnet": {"field-untuned": {}},
}
