"""Writes published models as ONNX files: python examples/make_models.py resnet18 minilm

All need `pip install huggingface_hub safetensors`. The optimised and 4-bit forms of MiniLM also
need onnx_ir and transformers, dinov2 needs transformers and torch, and smollm needs optimum-onnx.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import helper, numpy_helper
from safetensors.numpy import load_file

BATCH_NORM_EPSILON = 1e-5


class Classifier:
    """A timm network as an ONNX graph, with each batch norm folded as PyTorch's exporter does."""

    def __init__(self, weights: dict[str, np.ndarray]) -> None:
        self.weights = weights
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def node(self, kind: str, *inputs: str | np.ndarray, **attributes: object) -> str:
        output = f"{kind.lower()}_{len(self.nodes)}"
        names = []
        for place, value in enumerate(inputs):
            names.append(value if isinstance(value, str) else f"{output}_{place}")
            if not isinstance(value, str):
                self.constants.append(numpy_helper.from_array(value, names[-1]))
        self.nodes.append(helper.make_node(kind, names, [output], **attributes))
        return output

    def conv(self, data: str, conv: str, norm: str, stride: int, groups: int = 1) -> str:
        gain, shift, mean, variance = (
            self.weights[f"{norm}.{part}"]
            for part in ("weight", "bias", "running_mean", "running_var")
        )
        scale = gain / np.sqrt(variance + BATCH_NORM_EPSILON)
        kernel = self.weights[f"{conv}.weight"] * scale[:, None, None, None]
        window = {"strides": [stride] * 2, "pads": [kernel.shape[-1] // 2] * 4}
        return self.node("Conv", data, kernel, shift - mean * scale, group=groups, **window)

    def with_head(self, x: str, head: str, name: str) -> onnx.ModelProto:
        x = self.node("Flatten", self.node("GlobalAveragePool", x))
        weight, bias = (self.weights[f"{head}.{part}"] for part in ("weight", "bias"))
        x = self.node("Gemm", x, weight, bias, transB=1)
        image, logits = (
            helper.make_tensor_value_info(tensor, onnx.TensorProto.FLOAT, ["batch", *shape])
            for tensor, shape in (("image", [3, 224, 224]), (x, [1000]))
        )
        graph = helper.make_graph(self.nodes, name, [image], [logits], self.constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


class ResNet18(Classifier):
    def block(self, data: str, name: str) -> str:
        shrinks = f"{name}.downsample.0.weight" in self.weights
        x = self.node("Relu", self.conv(data, f"{name}.conv1", f"{name}.bn1", 2 if shrinks else 1))
        x = self.conv(x, f"{name}.conv2", f"{name}.bn2", 1)
        if shrinks:
            data = self.conv(data, f"{name}.downsample.0", f"{name}.downsample.1", 2)
        return self.node("Relu", self.node("Add", x, data))

    def model(self) -> onnx.ModelProto:
        x = self.node("Relu", self.conv("image", "conv1", "bn1", 2))
        x = self.node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
        for layer in range(1, 5):
            x = self.block(self.block(x, f"layer{layer}.0"), f"layer{layer}.1")
        return self.with_head(x, "fc", "resnet18")


class MobileNetV2(Classifier):
    # After the first, each stage's number of blocks, and the stride of its first one.
    STAGES = (2, 2), (3, 2), (4, 2), (3, 1), (3, 2), (1, 1)

    def relu6(self, x: str) -> str:
        return self.node("Clip", x, np.array(0, "float32"), np.array(6, "float32"))

    def depthwise(self, x: str, name: str, norm: str, stride: int) -> str:
        channels = len(self.weights[f"{name}.conv_dw.weight"])
        return self.relu6(self.conv(x, f"{name}.conv_dw", f"{name}.{norm}", stride, channels))

    def block(self, data: str, name: str, stride: int) -> str:
        x = self.relu6(self.conv(data, f"{name}.conv_pw", f"{name}.bn1", 1))
        x = self.depthwise(x, name, "bn2", stride)
        return self.conv(x, f"{name}.conv_pwl", f"{name}.bn3", 1)

    def model(self) -> onnx.ModelProto:
        x = self.relu6(self.conv("image", "conv_stem", "bn1", 2))
        x = self.depthwise(x, "blocks.0.0", "bn1", 1)
        x = self.conv(x, "blocks.0.0.conv_pw", "blocks.0.0.bn2", 1)
        for stage, (count, stride) in enumerate(self.STAGES, start=1):
            x = self.block(x, f"blocks.{stage}.0", stride)
            for place in range(1, count):
                x = self.node("Add", self.block(x, f"blocks.{stage}.{place}", 1), x)
        x = self.relu6(self.conv(x, "conv_head", "bn2", 1))
        return self.with_head(x, "classifier", "mobilenetv2")


def write_resnet18(path: Path) -> None:
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    onnx.save(ResNet18(weights).model(), path)


def write_mobilenetv2(path: Path) -> None:
    weights = load_file(hf_hub_download("timm/mobilenetv2_100.ra_in1k", "model.safetensors"))
    onnx.save(MobileNetV2(weights).model(), path)


def write_dinov2(path: Path) -> None:
    import torch
    from transformers import AutoModel

    model, image = AutoModel.from_pretrained("facebook/dinov2-small"), torch.zeros(1, 3, 224, 224)
    torch.onnx.export(model.eval(), (image,), path, input_names=["pixel_values"], dynamo=False)


def write_minilm(path: Path) -> None:
    shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path)


def write_minilm_int8(path: Path) -> None:
    """Quantised dynamically: the weights ahead of time, and each product's input as it runs."""
    shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"), path)


def write_minilm_fp16(path: Path) -> None:
    from onnxruntime.transformers.float16 import convert_float_to_float16

    write_minilm(path)
    onnx.save(convert_float_to_float16(onnx.load(path)), path)


def write_minilm_o2(path: Path) -> None:
    """With the fusions that Optimum calls O2."""
    from onnxruntime.transformers.optimizer import optimize_model

    write_minilm(path)
    optimized = optimize_model(str(path), "bert", num_heads=12, hidden_size=384, opt_level=2)
    optimized.save_model_to_file(str(path))


def write_minilm_4bit(path: Path) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    write_minilm(path)
    quantizer = MatMulNBitsQuantizer(onnx.load(path), block_size=32, is_symmetric=True)
    quantizer.process()
    onnx.save(quantizer.model.model, path)


def write_whisper(path: Path) -> None:
    shutil.copyfile(hf_hub_download("Xenova/whisper-tiny", "onnx/decoder_model_merged.onnx"), path)


def write_piper(path: Path) -> None:
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    shutil.copyfile(hf_hub_download("rhasspy/piper-voices", voice), path)


def write_smollm(path: Path) -> None:
    from optimum.exporters.onnx import main_export

    with tempfile.TemporaryDirectory() as folder:
        main_export("HuggingFaceTB/SmolLM2-135M-Instruct", folder, "text-generation-with-past")
        shutil.move(Path(folder, "model.onnx"), path)


WRITERS = {
    "resnet18": write_resnet18,
    "mobilenetv2": write_mobilenetv2,
    "dinov2": write_dinov2,
    "minilm": write_minilm,
    "minilm_int8": write_minilm_int8,
    "minilm_fp16": write_minilm_fp16,
    "minilm_o2": write_minilm_o2,
    "minilm_4bit": write_minilm_4bit,
    "whisper": write_whisper,
    "piper": write_piper,
    "smollm": write_smollm,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="+", choices=WRITERS)
    for name in parser.parse_args().names:
        WRITERS[name](Path(f"{name}.onnx"))
        print(f"Wrote {name}.onnx")
