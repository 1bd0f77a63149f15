"""An ordinary input that each model's engine must accept."""

TEXT = "input_ids=4x512"

# By model name, as `trtd path MODEL --shape ...` takes them.
COMMON = {
    "resnet18_dynamo/model": "input=8x3x224x224",
    "resnet18_legacy/model": "input=8x3x224x224",
    "vit/model": "pixel_values=4x3x224x224",
    "detr/model": "pixel_values=1x3x800x1066",
    "yolo_static/yolo11n": "images=1x3x640x640",
    "yolo_dynamic/yolo11n": "images=4x3x384x640",
    "yolo_nms/yolo11n": "images=1x3x640x640",
    "yolo_dynamic_nms/yolo11n": "images=1x3x640x640",
    "fasterrcnn_legacy/model": "images=1x3x320x320",
    "ssdlite_legacy/model": "images=1x3x320x320",
    "distilbert/model": TEXT,
    "distilbert_dynamo/model": TEXT,
    "distilbert_legacy/model": TEXT,
    "distilbert_auto/model": TEXT,
    "minilm/model": TEXT,
    "minilm/model_quantized": TEXT,
    "minilm/model_fp16": TEXT,
    "minilm/model_O2": TEXT,
    "distilgpt2/model": "input_ids=1x1 past_key_values.0.key=1x12x200x64 attention_mask=1x201",
    "t5/encoder_model": TEXT,
    "t5/decoder_model": "input_ids=1x20 encoder_hidden_states=1x300x512",
    "t5/decoder_with_past_model": "input_ids=1x1 past_key_values.0.encoder.key=1x8x300x64",
    "t5/decoder_model_merged": "input_ids=1x1 encoder_hidden_states=1x300x512",
    "whisper/encoder_model": "input_features=1x80x3000",
    "whisper/decoder_model": "input_ids=1x4 encoder_hidden_states=1x1500x384",
    "whisper/decoder_with_past_model": "input_ids=1x1 past_key_values.0.encoder.key=1x6x1500x64",
    "whisper/decoder_model_merged": "input_ids=1x1 encoder_hidden_states=1x1500x384",
    "wav2vec2/model": "input_values=1x160000",
    "piper/en_US-john-medium": "input=1x120",
}
OTHER_FAMILIES = {
    "roberta/model": TEXT,
    "dinov2/model": "pixel_values=4x3x224x224",
    "resnet50/model": "pixel_values=8x3x224x224",
    "smollm2/model": "input_ids=1x1 past_key_values.0.key=1x3x700x64 attention_mask=1x701",
    "bart/encoder_model": "input_ids=2x1024",
    "bart/decoder_model": "input_ids=1x20 encoder_hidden_states=1x1024x64",
    "trocr/encoder_model": "pixel_values=2x3x384x384",
    "trocr/decoder_model": "input_ids=1x20 encoder_hidden_states=1x577x64",
    "clip/model": "input_ids=4x77 pixel_values=2x3x224x224",
    "swin/model": "pixel_values=4x3x224x224",
    "segformer/model": "pixel_values=1x3x512x512",
    "ast/model": "input_values=2x1024x128",
    "lraspp/model": "images=1x3x520x780",
    "unet/model": "images=1x3x256x384",
    "lstm/model": "features=4x300x40",
}
# Files from their makers' packages, with what each package's own code sends.
VAD = "input=1x576 state=2x1x128"
PACKAGED = {
    "silero/silero_vad": VAD,
    "silero/silero_vad_half": VAD,
    "silero/silero_vad_op18_ifless": VAD,
    "silero/silero_vad_16k_sequence": "input=512x576",
    "rapidocr/PP-OCRv6_det_small": "x=1x3x1088x1920",  # A full-HD screenshot.
    "rapidocr/PP-OCRv6_rec_small": "x=6x3x48x1600",
    "openwakeword/melspectrogram": "input=1x1760",
    "openwakeword/embedding_model": "input_1=1x76x32x1",
    "openwakeword/hey_jarvis_v0.1": "x.1=1x16x96",
    "speechmos/plcmos_v2": "degraded_audio=1x1x626x257",
    "kokoro/model": "input_ids=1x120",
    "aecmos/Run_1668423760_Stage_0": "input=1x3x1251x160",  # It cuts clips at 20 seconds.
    "dnsmos/sig_bak_ovr": "input_1=1x144160",
    "basic_pitch/nmp": "serving_default_input_2:0=1x43844x1",
    "ddddocr/common_old": "input1=1x1x64x256",
    "ddddocr/common_det": "images=1x3x416x416",
    "g2p_id/bert_mlm": "input_1=1x32",
    "g2p_id/encoder_model": "input_1=1x24x28",
    "g2p_id/decoder_model": "input_2=1x1x32 input_3=1x256",
    "magika/model": "bytes=1000x2048",  # Its batches have up to 1,000 files.
    "onnx_asr/nemo128": "waveforms=8x320000 waveforms_lens=8",  # Eight segments of 20 seconds.
    "onnx_asr/resample_44_16": "waveforms=1x1323000",  # 30 seconds at 44.1 kHz.
    "piper_text/nakdimon": "input_1=1x3000",  # A whole text, in characters.
    "piper_text/model": "char_inputs=1x12000",  # Its stated limit.
    "rapid_orientation/rapid_orientation": "x=3x3x224x224",
    "smart_turn/smart-turn-v3.2-cpu": "input_features=1x80x800",
    "swift_f0/model": "audio=1x485376",  # Its window, with the frames on both sides.
    "khmersm/model": "x=1x300",  # One run of letters.
    "lekcut/attacut-sc": "input=1x2x3000",  # A whole text, in characters.
    "lekcut/deepcut": "input_1=3000x21",  # A row for each character.
    "lekcut/oskut-ws": "input1=1000x21",  # The third of them that deepcut is least sure of.
    "pythainlp/thai2rom_encoder": "input_tensor=1x12",
    "pythainlp/thai2rom_decoder": "encoder_outputs=1x12x256 mask=1x12",
    "rapid_layout/layout_cdla": "image=1x3x800x608",
}
# These inputs need gigabytes of activations, which trtd sets aside only if a profile asks for it.
PAST_THE_BUDGET = {
    "magika/model": "[profiles.default]\nbatch = [1, 1, 1000]",
    "piper_text/model": "[profiles.default]\nbatch = 1\ndims.seq = [1, 128, 12000]",
}
# For a model that has an engine for each mode.
VALUES = {
    "silero/silero_vad": "sr=16000",
    "silero/silero_vad_op18_ifless": "sr=16000",
    "t5/decoder_model_merged": "use_cache_branch=false",
    "whisper/decoder_model_merged": "use_cache_branch=false",
}
EXPORTED = COMMON | OTHER_FAMILIES
ACCEPTS = EXPORTED | PACKAGED
