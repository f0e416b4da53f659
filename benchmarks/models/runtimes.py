"""How each contender loads a model. Each imports only its runtime, as its memory is measured."""

import functools
import runpy
import sys
from pathlib import Path

from benchmarks.models.suite import Arrays, Infer
from tunery.core.startup import use_runtime_only


def tvm_library(path: str, threads: int) -> Infer:
    use_runtime_only()
    return runpy.run_path(str(Path(path).with_name("run_model.py")))["load"](path)


def onnx_runtime(path: str, threads: int) -> Infer:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    if (kernels := Path(path).with_name("kernels.so")).exists():  # from `tunery compile`
        options.register_custom_ops_library(str(kernels.absolute()))
    session = onnxruntime.InferenceSession(path, options)
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(None, inputs), strict=True))


def openvino(path: str, threads: int, rounded_block: int = 0) -> Infer:
    """With `rounded_block`, it may round activations to int8, as an accuracy level of 4 allows."""
    sys.modules["openvino_telemetry"] = None  # a benchmark should send nothing
    from openvino import Core

    options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    options |= {"DYNAMIC_QUANTIZATION_GROUP_SIZE": rounded_block, "ENABLE_HYPER_THREADING": True}
    model = Core().compile_model(path, "CPU", options)
    request, names = model.create_infer_request(), [each.any_name for each in model.outputs]
    return lambda inputs: dict(
        zip(names, request.infer(inputs, share_inputs=True).to_tuple(), strict=True)
    )


def torch_compile(name: str, threads: int) -> Infer:
    import torch
    from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, DynamicCache

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    is_decoder = AutoConfig.from_pretrained(name).architectures[0].endswith("CausalLM")
    kind = AutoModelForCausalLM if is_decoder else AutoModel
    model = torch.compile(kind.from_pretrained(name, dtype=torch.float32).eval())

    def infer(inputs: Arrays) -> dict[str, object]:
        tensors = {n: torch.from_numpy(x) for n, x in inputs.items() if not n.startswith("past")}
        if not is_decoder:
            return model(**tensors)
        # It keeps its cache in an object of its own.
        outputs = model(**tensors, past_key_values=inputs.get("past_key_values", DynamicCache()))
        return {"logits": outputs.logits.numpy(), "present": outputs.past_key_values}

    return infer


def torch_compile_frozen(source: str, threads: int) -> Infer:
    """At its best for one size: the weights are constants, and images have their channels last."""
    import torch
    from torch._inductor import config

    from benchmarks.models.torch_twin import Twin

    config.freezing = True
    if not source.endswith(".onnx"):
        return torch_compile(source, threads)
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    model = torch.compile(Twin(source).eval().to(memory_format=torch.channels_last))
    return lambda inputs: {"logits": model(torch.from_numpy(inputs["image"]))}


RUNTIMES = {
    "TVM": tvm_library,
    "ONNX Runtime": onnx_runtime,
    "OpenVINO": openvino,
    "OpenVINO, rounding": functools.partial(openvino, rounded_block=32),
    "torch.compile": torch_compile,
    "torch.compile, frozen": torch_compile_frozen,
}
