"""The folder that users get: the compiled model, and the files that go with its source."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from tunery.core.compiled import KERNELS_FILE, MODEL_FILE, REPORT_FILE
from tunery.logs.folder import check_names, write_log

# What tokenizers, processors and sentence-transformers read from a model's folder.
_SIDE_FILES = re.compile(
    r"((\w+_)?config|tokenizer|special_tokens_map|added_tokens|vocab|modules|normalizer"
    r"|config_sentence_transformers|chat_template)\.json"
    r"|(vocab|merges)\.txt|(spiece|sentencepiece(\.bpe)?|tokenizer)\.model|\w+\.spm"
    r"|chat_template\.jinja|\d+_\w+/(config\.json|model\.safetensors)"
)


def side_files(source: Path) -> dict[str, Path]:
    """Those to copy, by their names in the result. A hub's model may lie in a folder `onnx`."""
    folders = [source.absolute().parent]
    folders[:0] = [folders[0].parent] * (folders[0].name == "onnx")
    found = {
        name: path
        for folder in folders
        for path in (*folder.glob("*"), *folder.glob("[0-9]*_*/*"))
        if _SIDE_FILES.fullmatch(name := path.relative_to(folder).as_posix()) and path.is_file()
    }
    own = source.with_name(f"{source.name}.json")  # as a Piper voice has
    return found | ({"model.onnx.json": own} if own.is_file() else {})


def check_folder(out: Path, field: str = "--out") -> None:
    """Refuse one in which the result would replace a file of the user's, such as the source."""
    check_names(out, [MODEL_FILE, KERNELS_FILE, REPORT_FILE], field)


def write_folder(out: Path, files: Mapping[str, Path | bytes], field: str = "--out") -> None:
    """A name may have one folder in it. The model comes last."""
    folders = defaultdict[Path, dict[str, bytes]](dict)
    for name, file in files.items():
        folders[(out / name).parent][Path(name).name] = (
            file.read_bytes() if isinstance(file, Path) else file
        )
    for folder in sorted(folders, reverse=True):
        write_log(folder, folders[folder], field)
