"""Hugging Face's libraries load a compiled folder as they load its source."""

import numpy as np
import pytest

from tests.custom_ops.conftest import compile_file, options_for

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
WORDS = "[PAD] [UNK] [CLS] [SEP] a tuned model is never wrong".split()  # noqa: SIM905


def test_sentence_transformers(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    import transformers

    (tmp_path / "vocab.txt").write_text("\n".join(WORDS))
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.BertConfig(len(WORDS), num_hidden_layers=1, **sizes)
    transformers.set_seed(0)
    transformers.BertModel(config).save_pretrained(tmp_path / "torch")
    transformers.BertTokenizerFast(str(tmp_path / "vocab.txt")).save_pretrained(tmp_path / "torch")
    source = library.SentenceTransformer(str(tmp_path / "torch"), backend="onnx")
    source.save_pretrained(str(tmp_path / "source"))
    dims, out = ["--dim=batch_size=1..4", "--dim=sequence_length=1..8"], tmp_path / "out"
    report = compile_file(tmp_path / "source" / "onnx" / "model.onnx", out, *dims)
    assert report["parts"] and not report["stayed"]
    settings = {"session_options": options_for(out), "provider": "CPUExecutionProvider"}
    compiled = library.SentenceTransformer(str(out), backend="onnx", model_kwargs=settings)
    for sentences in ["a model", "never wrong a"], ["a tuned model is never wrong " * 3]:
        np.testing.assert_allclose(compiled.encode(sentences), source.encode(sentences), atol=1e-5)


def test_optimums_generate(tmp_path):
    optimum = pytest.importorskip("optimum.onnxruntime")
    import torch
    import transformers

    config = transformers.GPT2Config(99, 64, 32, 1, 2, initializer_range=0.5)
    config.bos_token_id = config.eos_token_id = 0
    transformers.set_seed(0)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "torch")
    source = optimum.ORTModelForCausalLM.from_pretrained(tmp_path / "torch", export=True)
    source.save_pretrained(tmp_path / "source")
    dims = ["--dim=batch_size=1,sequence_length=1..8,past_sequence_length=0..16"]
    report = compile_file(tmp_path / "source" / "model.onnx", out := tmp_path / "out", *dims)
    assert report["parts"] and not report["stayed"]
    compiled = optimum.ORTModelForCausalLM.from_pretrained(out, session_options=options_for(out))
    # It runs past the compiled range.
    settings = {"input_ids": torch.tensor([[5, 9, 33]]), "max_new_tokens": 24, "min_new_tokens": 24}
    assert compiled.generate(**settings).tolist() == source.generate(**settings).tolist()
