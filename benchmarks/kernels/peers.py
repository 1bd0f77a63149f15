"""peers.py TOOL PRECISION MODEL SAMPLES OUT: another converter, with its settings for TensorRT.

It runs in the exporters' environment, with `requirements.txt` on its path.
"""

import sys

import numpy as np
import onnx


def onnx_runtime(precision, model, samples, out):
    from onnxruntime import quantization as q

    class Reader(q.CalibrationDataReader):
        rows = zip(*samples.values(), strict=True)

        def get_next(self):
            row = next(self.rows, None)
            return row and {name: x[None] for name, x in zip(samples, row, strict=True)}

    if precision == "fp16":
        from onnxruntime.transformers.float16 import convert_float_to_float16

        onnx.save(convert_float_to_float16(onnx.load(model), keep_io_types=True), out)
    elif precision == "int4":
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        options = {"block_size": 64, "is_symmetric": True, "quant_format": q.QuantFormat.QDQ}
        (quantiser := MatMulNBitsQuantizer(onnx.load(model), **options)).process()
        quantiser.model.save_model_to_file(out)
    else:
        options = {"extra_options": {"ActivationSymmetric": True, "QuantizeBias": False}}
        if precision == "fp8":
            options |= dict.fromkeys(("activation_type", "weight_type"), q.QuantType.QFLOAT8E4M3FN)
            options["calibrate_method"] = q.CalibrationMethod.Distribution
        q.quantize_static(model, out, Reader(), per_channel=precision == "int8", **options)


def modelopt(precision, model, samples, out):
    if precision == "fp16":
        from modelopt.onnx.autocast import convert_to_mixed_precision

        np.savez(first := f"{out}.npz", **{name: x[:1] for name, x in samples.items()})
        options = {"keep_io_types": True, "calibration_data": first, "providers": ["cpu"]}
        onnx.save(convert_to_mixed_precision(model, **options), out)
        return
    from modelopt.onnx.quantization import quantize

    shapes = (f"{name}:{'x'.join(map(str, x[:1].shape))}" for name, x in samples.items())
    quantize(
        model,
        precision,
        samples,
        "rtn_dq" if precision == "int4" else "max",
        calibration_shapes=",".join(shapes),
        calibration_eps=["cpu"],
        block_size=64 if precision == "int4" else None,
        output_path=out,
    )


if __name__ == "__main__":
    tool, precision, model, samples, out = sys.argv[1:]
    convert = {"onnxruntime": onnx_runtime, "modelopt": modelopt}[tool]
    convert(precision, model, dict(np.load(samples)), out)
