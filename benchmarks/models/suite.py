"""The models, the sizes at which they are timed, and inputs for them."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tunery.compiler.dimensions import label_of, ranges_in

Arrays = dict[str, np.ndarray]
Infer = Callable[[Arrays], Mapping[str, Any]]

VOCABULARY = 30_000
PROMPT_TOKENS, NEW_TOKENS = 16, 64


def image() -> Arrays:
    return {"image": np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)}


def sentence(length: int) -> Callable[[], Arrays]:
    """Random tokens, of which the last quarter is padding."""
    tokens = np.random.default_rng(0).integers(VOCABULARY, size=(1, length))
    mask = (np.arange(length)[None] < 0.75 * length).astype("int64")
    return lambda: {"input_ids": tokens, "attention_mask": mask, "token_type_ids": tokens % 2}


def batch_of_images(batch: int) -> Callable[[], Arrays]:
    return lambda: {"pixel_values": np.repeat(image()["image"], batch, 0)}


def tokens(batch: int, length: int) -> Callable[[], Arrays]:
    arrays = sentence(length)()
    return lambda: {name: arrays[name].repeat(batch, 0) for name in ("input_ids", "attention_mask")}


def state(*shape: int) -> np.ndarray:
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


def caches(layers: int, heads: int, lengths: Mapping[str, int]) -> Arrays:
    """`lengths` has one for each kind of cache, by its part of the inputs' names."""
    return {
        f"past_key_values.{layer}.{kind}{part}": state(1, heads, length, 64)
        for layer in range(layers)
        for kind, length in lengths.items()
        for part in ("key", "value")
    }


def decoder_step(new: int, past: int, layers: int = 6, heads: int = 12) -> Callable[[], Arrays]:
    places = {"position_ids": np.arange(past, past + new)[None]}
    mask = {"attention_mask": np.ones((1, past + new), "int64")}
    return lambda: tokens(1, new)() | places | mask | caches(layers, heads, {"": past})


def t5_step(source: int, past: int) -> Callable[[], Arrays]:
    """One token from its decoder. With no past, it takes the branch that has no cache."""
    return lambda: {
        "encoder_attention_mask": np.ones((1, source), "int64"),
        "input_ids": tokens(1, 1)()["input_ids"],
        "encoder_hidden_states": state(1, source, 512),
        "use_cache_branch": np.array([past > 0]),
        **caches(6, 8, {"decoder.": past, "encoder.": source}),
    }


def whisper_step(new: int, past: int) -> Callable[[], Arrays]:
    """Its decoder over 30 s of sound. With no past, it takes the branch that has no cache."""

    return lambda: {
        "input_ids": tokens(1, new)()["input_ids"],
        "encoder_hidden_states": state(1, 1500, 384),
        "use_cache_branch": np.array([past > 0]),
        **caches(4, 6, {"decoder.": past, "encoder.": 1500}),
    }


def phonemes(count: int) -> Callable[[], Arrays]:
    """For a voice, with its noise turned off, so that two runs give the same sound."""
    ids, scales = tokens(1, count)()["input_ids"] % 120, np.array([0, 1, 0], "float32")
    return lambda: {"input": ids, "input_lengths": np.array([count]), "scales": scales}


def prompt() -> Arrays:
    tokens = np.random.default_rng(0).integers(VOCABULARY, size=(1, PROMPT_TOKENS))
    cache = np.zeros((1, 3, 0, 64), np.float32)
    names = (f"past_key_values.{layer}.{part}" for layer in range(30) for part in ("key", "value"))
    return {"input_ids": tokens} | dict.fromkeys(names, cache)


def first_output(infer: Infer, inputs: Arrays) -> np.ndarray:
    return np.asarray(next(iter(infer(inputs).values())))


def greedy_tokens(infer: Infer, inputs: Arrays) -> np.ndarray:
    inputs, tokens, seen = dict(inputs), [], 0
    while len(tokens) < NEW_TOKENS:
        places = np.arange(seen, seen := seen + inputs["input_ids"].shape[1])
        mask = np.ones((1, seen), "int64")
        outputs = dict(infer(inputs | {"attention_mask": mask, "position_ids": places[None]}))
        tokens.append(outputs.pop("logits")[0, -1].argmax())
        inputs = {name.replace("present", "past_key_values"): x for name, x in outputs.items()}
        inputs["input_ids"] = np.array([tokens[-1:]])
    return np.array(tokens)


@dataclass(frozen=True)
class Case:
    model: str  # as examples/make_models.py names it, or a file of one of the EXPORTS
    dims: dict[str, int | str]
    inputs: dict[str, Callable[[], Arrays]]  # by the name of the row that times them
    task: Callable[[Infer, Arrays], np.ndarray] = first_output
    on_hub: str | None = None  # the same model for PyTorch's transformers
    has_torch_twin: bool = False  # torch_twin.py can run its file
    fixed_twins: tuple[str, ...] = ()  # cases that are each tuned for one of its sizes alone
    quantiser: str | None = None  # of those in quantisers.py, for the file that is tuned
    needs_examples: bool = False  # the data decides its sizes, so only `tunery compile` takes it
    runs_on_openvino: bool = True
    tolerance: float = 1e-4  # of the largest output


SENTENCE = {"batch_size": 1, "sequence_length": 128}
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
LENGTHS = {f"length {length}": sentence(length) for length in (1, 7, 33, 128, 300, 512)}
AT_128 = {"length 128": LENGTHS["length 128"]}
# By folder: the model and the task that `optimum-cli export onnx` is given.
EXPORTS = {
    "resnet50": ("microsoft/resnet-50", "image-classification"),
    "distilbert": (
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "text-classification",
    ),
    "distilgpt2": ("distilbert/distilgpt2", "text-generation-with-past"),
    "smollm": ("HuggingFaceTB/SmolLM2-135M-Instruct", "text-generation-with-past"),
    "t5": ("google-t5/t5-small", "text2text-generation-with-past"),
}


def exported(
    name: str,
    model: str,
    dims: dict[str, int | str],
    inputs: Callable[..., Callable[[], Arrays]],
    rows: list[tuple[int, ...]],
    **options: Any,
) -> dict[str, Case]:
    """A case for the ranges in `dims`, and one for each row, which has a size for each range."""
    varying = list(ranges_in(dims))
    twins = {}
    for sizes in rows:
        own = dict(zip(varying, sizes, strict=True))
        # A fixed size cannot be 0, so the shortest range stands for it.
        alone = {dimension: size or "0..1" for dimension, size in own.items()}
        twins[f"{name}@{'x'.join(map(str, sizes))}"] = Case(
            model, dims | alone, {label_of(own): inputs(*sizes)}
        )
    timed = {row: arrays for twin in twins.values() for row, arrays in twin.inputs.items()}
    return {name: Case(model, dims, timed, fixed_twins=tuple(twins), **options), **twins}


CASES = {
    **exported(
        "resnet50",
        "exports/resnet50/model",
        {"batch_size": "1..8", "num_channels": 3, "height": 224, "width": 224},
        batch_of_images,
        [(1,), (8,)],
    ),
    **exported(
        "distilbert",
        "exports/distilbert/model",
        {"batch_size": "1..16", "sequence_length": "1..512"},
        tokens,
        [(1, 16), (1, 128), (1, 512), (16, 64)],
    ),
    **exported(
        "distilgpt2",
        "exports/distilgpt2/model",
        {"batch_size": 1, "sequence_length": "1..256", "past_sequence_length": "0..768"},
        decoder_step,
        [(128, 0), (1, 32), (1, 700)],
    ),
    **exported(
        "t5_encoder",
        "exports/t5/encoder_model",
        {"batch_size": 1, "encoder_sequence_length": "1..128"},
        functools.partial(tokens, 1),
        [(16,), (128,)],
    ),
    **exported(
        "t5_decoder",
        "exports/t5/decoder_model_merged",
        {
            "batch_size": 1,
            "decoder_sequence_length": 1,
            "encoder_sequence_length": "1..128",
            "past_decoder_sequence_length": "0..128",
        },
        t5_step,
        [(64, 0), (16, 16), (128, 127)],
        runs_on_openvino=False,  # it refuses an If whose outputs differ in rank
    ),
    "resnet18": Case("resnet18", {"batch": 1}, {"one image": image}, has_torch_twin=True),
    "mobilenetv2": Case("mobilenetv2", {"batch": 1}, {"one image": image}, has_torch_twin=True),
    "dinov2": Case(
        "dinov2",
        {},
        {"one image": lambda: {"pixel_values": image()["image"]}},
        on_hub="facebook/dinov2-small",
    ),
    # A rounding error moves some activations to the next of their 256 levels.
    "distilbert_int8": Case(
        "exports/distilbert/model",
        {"batch_size": 1, "sequence_length": "1..512"},
        {f"length {length}": tokens(1, length) for length in (16, 128, 512)},
        quantiser="dynamic",
        tolerance=0.2,
    ),
    "resnet50_int8": Case(
        "exports/resnet50/model",
        {"batch_size": 1, "num_channels": 3, "height": 224, "width": 224},
        {"one image": batch_of_images(1)},
        quantiser="static",
        tolerance=0.2,
    ),
    "smollm_4bit": Case(
        "exports/smollm/model",
        {"batch_size": 1, "sequence_length": "1..256", "past_sequence_length": "0..768"},
        {"a token after 64": decoder_step(1, 64, 30, 3), "128 tokens": decoder_step(128, 0, 30, 3)},
        quantiser="four_bits",
        tolerance=0.4,
    ),
    "minilm_int8": Case("minilm_int8", SENTENCE, AT_128, tolerance=0.1),
    "minilm": Case("minilm", SENTENCE, AT_128, on_hub=MINILM),
    "minilm_fp16": Case("minilm_fp16", SENTENCE, AT_128, tolerance=5e-3),
    "minilm_range": Case(
        "minilm",
        SENTENCE | {"sequence_length": "1..512"},
        LENGTHS,
        on_hub=MINILM,
        fixed_twins=("minilm",),
    ),
    "minilm_o2": Case("minilm_o2", SENTENCE, AT_128),
    "minilm_4bit": Case("minilm_4bit", SENTENCE, AT_128),
    "whisper": Case(
        "whisper",
        {
            "batch_size": 1,
            "decoder_sequence_length": "1..8",
            "past_decoder_sequence_length": "0..440:32",
            "encoder_sequence_length / 2": 1500,
            "encoder_sequence_length_out": 1500,
        },
        {"first step": whisper_step(4, 0), "step 32": whisper_step(1, 32)},
        runs_on_openvino=False,  # it refuses an If whose outputs differ in rank
    ),
    "piper": Case(
        "piper",
        {"batch_size": 1, "phonemes": "10..300"},
        {f"{count} phonemes": phonemes(count) for count in (10, 80, 300)},
        needs_examples=True,
        tolerance=5e-3,
    ),
    "smollm": Case(
        "smollm",
        {"batch_size": 1, "sequence_length": "1..64", "past_sequence_length": "0..512:48"},
        {f"{NEW_TOKENS} tokens": prompt},
        greedy_tokens,
        on_hub="HuggingFaceTB/SmolLM2-135M-Instruct",
        tolerance=0,
    ),
}
