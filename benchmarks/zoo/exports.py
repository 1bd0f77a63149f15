"""exports.py FOLDER [EXPORT...]: makes the exports, in the environment of `requirements.txt`.

Ultralytics is AGPL: it makes test files here, and is never a dependency. YOLO, the torchvision
models and those called untrained have random weights.
"""

import contextlib
import os
import shutil
import sys
from functools import partial
from pathlib import Path

os.environ |= {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "false", "ORT_DISABLE_TELEMETRY": "1"}

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def optimum(repo, task, folder):
    from optimum.exporters.onnx import main_export

    main_export(repo, folder, task=task, do_validation=False)


def hub(repo, names, folder):
    from huggingface_hub import hf_hub_download

    for name in names:
        shutil.copy(hf_hub_download(repo, name), folder / Path(name).name)


def yolo(config, options, folder):
    from ultralytics import YOLO

    with contextlib.chdir(folder):
        YOLO(config).export(format="onnx", **options)


def torch_export(model, inputs, axes, dynamo, folder):
    import torch

    if dynamo:
        options = {"dynamic_shapes": tuple(axes for _ in inputs)}
    else:
        options = {
            "dynamic_axes": dict.fromkeys(inputs, axes) if axes else None,
            "opset_version": 17,
        }
    torch.onnx.export(
        model.eval(),
        tuple(inputs.values()),
        folder / "model.onnx",
        input_names=list(inputs),
        dynamo=dynamo,
        verbose=False,
        **options,
    )


def resnet18(dynamo, folder):
    import timm
    import torch

    model = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True)
    torch_export(model, {"input": torch.randn(2, 3, 224, 224)}, {0: "batch"}, dynamo, folder)


def distilbert(dynamo, named, folder):
    import torch
    import transformers

    model = transformers.AutoModelForSequenceClassification.from_pretrained(SST2)
    text = transformers.AutoTokenizer.from_pretrained(SST2)(
        ["fine", "a long bore"], padding=True, return_tensors="pt"
    )
    axes = {0: "batch", 1: "sequence"} if named else dict.fromkeys((0, 1), torch.export.Dim.AUTO)
    torch_export(
        model, {name: text[name] for name in ("input_ids", "attention_mask")}, axes, dynamo, folder
    )
    model.config.save_pretrained(folder)


def detector(name, folder):
    import torch
    import torchvision

    torch.manual_seed(0)
    model = getattr(torchvision.models.detection, name)(
        weights=None, weights_backbone=None, num_classes=5
    )
    torch_export(model, {"images": torch.rand(1, 3, 320, 320)}, None, False, folder)


def minilm(folder):
    import onnx
    from onnxruntime.transformers import float16, optimizer

    hub(
        "Xenova/all-MiniLM-L6-v2",
        ["config.json", "onnx/model.onnx", "onnx/model_quantized.onnx"],
        folder,
    )
    plain = str(folder / "model.onnx")
    onnx.save(
        float16.convert_float_to_float16(onnx.load(plain), keep_io_types=True),
        folder / "model_fp16.onnx",
    )
    fused = optimizer.optimize_model(plain, "bert", num_heads=12, hidden_size=384, opt_level=0)
    fused.save_model_to_file(str(folder / "model_O2.onnx"))


def untrained(family, task, folder):
    """A small model with random weights, and the family's own graph and preprocessor."""
    import transformers as hf
    from optimum.exporters.onnx import onnx_export_from_model

    small = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    small |= {"intermediate_size": 128}
    decoder = {"d_model": 64, "decoder_layers": 2, "decoder_attention_heads": 2, "vocab_size": 999}
    match family:
        case "bart":
            config = hf.BartConfig(encoder_layers=2, encoder_attention_heads=2, **decoder)
            model, preprocessor = hf.BartForConditionalGeneration(config), None
        case "trocr":
            parts = hf.ViTConfig(image_size=384, **small), hf.TrOCRConfig(**decoder)
            config = hf.VisionEncoderDecoderConfig.from_encoder_decoder_configs(*parts)
            model, preprocessor = (
                hf.VisionEncoderDecoderModel(config),
                hf.ViTImageProcessor(size=384),
            )
        case "clip":
            model = hf.CLIPModel(hf.CLIPConfig(text_config=small, vision_config=small))
            preprocessor = hf.CLIPImageProcessor()
        case "swin":
            model = hf.SwinForImageClassification(hf.SwinConfig(embed_dim=24, depths=[2, 2, 2, 2]))
            preprocessor = hf.ViTImageProcessor()
        case "segformer":
            model = hf.SegformerForSemanticSegmentation(hf.SegformerConfig())
            preprocessor = hf.SegformerImageProcessor()
        case _:
            model = hf.ASTForAudioClassification(hf.ASTConfig(**small))
            preprocessor = hf.ASTFeatureExtractor()
    onnx_export_from_model(model.eval(), folder, task=task, do_validation=False)
    if preprocessor:
        preprocessor.save_pretrained(folder)


def lraspp(folder):
    import torch
    import torchvision

    model = torchvision.models.segmentation.lraspp_mobilenet_v3_large(weights_backbone=None)
    axes = {0: "batch", 2: "height", 3: "width"}
    torch_export(model, {"images": torch.rand(1, 3, 224, 224)}, axes, False, folder)


def unet(folder):
    import torch
    from torch import nn

    class Level(nn.Module):
        def __init__(self, width, depth):
            super().__init__()
            inner = Level(2 * width, depth - 1) if depth else nn.ReLU()
            down, up = (
                nn.Conv2d(width, 2 * width, 3, padding=1),
                nn.ConvTranspose2d(2 * width, width, 2, 2),
            )
            self.below = nn.Sequential(nn.MaxPool2d(2), down, inner, up)
            self.merge = nn.Conv2d(2 * width, width, 3, padding=1)

        def forward(self, x):
            return self.merge(torch.cat([x, self.below(x)], 1))

    model = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), Level(8, 3))
    torch_export(model, {"images": torch.rand(1, 3, 64, 64)}, [0, 2, 3], False, folder)


def lstm(folder):
    import torch

    model = torch.nn.LSTM(40, 32, batch_first=True)
    torch_export(model, {"features": torch.rand(1, 9, 40)}, {0: "batch", 1: "time"}, False, folder)


def piper(voice):
    return partial(hub, "rhasspy/piper-voices", [f"{voice}.onnx", f"{voice}.onnx.json"])


EXPORTS = {
    "resnet18_dynamo": partial(resnet18, True),
    "resnet18_legacy": partial(resnet18, False),
    "vit": partial(optimum, "google/vit-base-patch16-224", "image-classification"),
    "detr": partial(optimum, "facebook/detr-resnet-50", "object-detection"),
    "yolo_static": partial(yolo, "yolo11n.yaml", {}),
    "yolo_dynamic": partial(yolo, "yolo11n.yaml", {"dynamic": True}),
    "yolo_nms": partial(yolo, "yolo11n.yaml", {"nms": True}),
    "yolo_dynamic_nms": partial(yolo, "yolo11n.yaml", {"dynamic": True, "nms": True, "batch": 4}),
    "fasterrcnn_legacy": partial(detector, "fasterrcnn_mobilenet_v3_large_320_fpn"),
    "ssdlite_legacy": partial(detector, "ssdlite320_mobilenet_v3_large"),
    "distilbert": partial(optimum, SST2, "text-classification"),
    "distilbert_dynamo": partial(distilbert, True, True),
    "distilbert_legacy": partial(distilbert, False, True),
    "distilbert_auto": partial(distilbert, True, False),
    "minilm": minilm,
    "distilgpt2": partial(optimum, "distilbert/distilgpt2", "text-generation-with-past"),
    "t5": partial(optimum, "google-t5/t5-small", "text2text-generation-with-past"),
    "whisper": partial(optimum, "openai/whisper-tiny", "automatic-speech-recognition-with-past"),
    "wav2vec2": partial(optimum, "facebook/wav2vec2-base-960h", "automatic-speech-recognition"),
    "piper": piper("en/en_US/john/medium/en_US-john-medium"),
    "roberta": partial(optimum, "FacebookAI/roberta-base", "feature-extraction"),
    "dinov2": partial(optimum, "facebook/dinov2-small", "feature-extraction"),
    "resnet50": partial(optimum, "microsoft/resnet-50", "image-classification"),
    "smollm2": partial(optimum, "HuggingFaceTB/SmolLM2-135M-Instruct", "text-generation-with-past"),
    "bart": partial(untrained, "bart", "text2text-generation"),
    "trocr": partial(untrained, "trocr", "image-to-text"),
    "clip": partial(untrained, "clip", "zero-shot-image-classification"),
    "swin": partial(untrained, "swin", "image-classification"),
    "segformer": partial(untrained, "segformer", "semantic-segmentation"),
    "ast": partial(untrained, "ast", "audio-classification"),
    "lraspp": lraspp,
    "unet": unet,
    "lstm": lstm,
    "kokoro": partial(
        hub, "onnx-community/Kokoro-82M-v1.0-ONNX", ["config.json", "onnx/model.onnx"]
    ),
}


def export_all(exports, root, names):
    """Skips what is there already. An export gets its name only once it is whole."""
    for name in names or exports:
        if not (root / name).exists():
            staged = root.resolve() / f".{name}"
            shutil.rmtree(staged, ignore_errors=True)
            staged.mkdir(parents=True)
            exports[name](staged)
            staged.rename(root / name)


if __name__ == "__main__":
    export_all(EXPORTS, Path(sys.argv[1]), sys.argv[2:])
