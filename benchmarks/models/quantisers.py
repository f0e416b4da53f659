"""ONNX Runtime's own quantisers, as their documentation has users call them."""

from collections.abc import Iterable
from pathlib import Path

from benchmarks.models.suite import Arrays, state


def dynamic(source: Path, result: Path) -> None:
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(source, result)


def static(source: Path, result: Path, examples: Iterable[Arrays] = ()) -> None:
    """QDQ, with a scale for each channel and uint8 activations. By default it sees noise."""
    from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

    waiting = iter(list(examples) or [{"pixel_values": state(1, 3, 224, 224)}])

    class Reader(CalibrationDataReader):
        def get_next(self) -> Arrays | None:
            return next(waiting, None)

    quantize_static(source, result, Reader(), per_channel=True, activation_type=QuantType.QUInt8)


def four_bits(source: Path, result: Path) -> None:
    import onnx
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    settings = {"block_size": 32, "is_symmetric": True, "accuracy_level": 4}
    quantizer = MatMulNBitsQuantizer(onnx.load(source), **settings)
    quantizer.process()
    onnx.save(quantizer.model.model, result)


QUANTISERS = {"dynamic": dynamic, "static": static, "four_bits": four_bits}
