"""Links a CPU model's weights into its library as plain data, which kernels read in place.

TVM would store them among its constants, and hold four copies of those while it loads a library.
"""

import hashlib
import math
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm import IRModule, relax
from tvm_ffi import libinfo

from ..passes.relax_calls import kernel_called

FUNCTION = "tunery_weight"
# For a smaller constant, the call that fetches it would cost more than the copies.
LEAST_BYTES = 1 << 14
ALIGNMENT = 64

# x86-64 linkers put .lrodata last, so that more than 2 GiB of it does not part code from its data.
DECLARATION = r"""
__asm__(".pushsection .lrodata, \"a\"\n.balign %(alignment)d\n"
        "%(name)s: .incbin \"%(file)s\"\n.byte 0\n.popsection");
extern __attribute__((visibility("hidden"))) char %(name)s[];
"""
SOURCE = r"""
#include <tvm/ffi/c_api.h>

%(declaration)s

%(shapes)s
static DLManagedTensor tensors[] = {
%(tensors)s
};

extern "C" int __tvm_ffi_%(function)s(void*, const TVMFFIAny* index, int32_t, TVMFFIAny* result) {
  result->type_index = kTVMFFITensor;
  result->zero_padding = 0;
  return TVMFFITensorFromDLPack(&tensors[index->v_int64], 0, 0, (void**)&result->v_obj);
}
"""


class LinkedWeights:
    """Takes the weights out of a module, into files in `folder`. `export` then links them in."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._data, self._source = folder / "weights.bin", folder / "weights.cc"
        self._indices: dict[tuple[Any, ...], int] = {}
        self._starts: list[int] = []
        self._shapes: list[str] = []
        self._tensors: list[str] = []

    def taken_from(self, module: IRModule) -> Any:
        """Only kernels' arguments are taken, so no caller ever holds one of these tensors."""

        def with_linked_weights(call: Any) -> Any:
            if kernel_called(call, module) is None:
                return call
            arguments = relax.Tuple(list(map(self._linked_argument, call.args[1].fields)))
            operands = [call.args[0], arguments, *call.args[2:]]
            return relax.Call(call.op, operands, call.attrs, call.ty_args)

        result = module.clone()
        for variable, function in module.functions_items():
            if isinstance(function, relax.Function):
                changed = tvm_ffi.structural_map(function, (tvm.ir.Call, with_linked_weights))
                result[variable] = changed
        return relax.transform.Normalize()(result)

    def export(self, executable: Any, path: str) -> None:
        """Any object files in the folder are linked too."""
        objects = sorted(map(str, self.folder.glob("*.o")))
        if not self._tensors:
            executable.export_library(path, addons=objects)
            return
        parts = {"shapes": "\n".join(self._shapes), "tensors": ",\n".join(self._tensors)}
        names = {"function": FUNCTION, "declaration": self.declaration("tunery_weights")}
        self._source.write_text(SOURCE % (parts | names))
        headers = libinfo.find_include_path(), libinfo.find_dlpack_include_path()
        options = [f"-I{folder}" for folder in headers]
        options.append("-Wl,--build-id=none")  # it would be a hash of all the weights
        executable.export_library(path, addons=[str(self._source), *objects], options=options)

    def declaration(self, name: str) -> str:
        """In C: an array that holds all the weights."""
        self._data.touch()
        # In octal, since the name passes through a string of C and one of the assembler.
        file = "".join(rf"\\{byte:03o}" for byte in bytes(self._data.absolute()))
        return DECLARATION % {"name": name, "file": file, "alignment": ALIGNMENT}

    def start_of(self, tensor: Any) -> int:
        """Where in that array a tensor of any size lies."""
        return self._starts[self._index_of(tensor)]

    def start_in(self, call: Any) -> int | None:
        """The same for an expression from `linked`, or None for another call."""
        is_own = call.args and getattr(call.args[0], "global_symbol", None) == FUNCTION
        return self._starts[int(call.args[1])] if is_own else None

    def _linked_argument(self, argument: Any) -> Any:
        tensor = argument.value if isinstance(argument, tvm.ir.GenericConst) else None
        return self.linked(tensor) if isinstance(tensor, tvm.runtime.Tensor) else argument

    def linked(self, tensor: Any) -> Any:
        """An expression that gives this tensor."""
        constant = relax.const(tensor)
        if tensor.dtype.bits < 8 or math.prod(tensor.shape) * tensor.dtype.itemsize < LEAST_BYTES:
            return constant
        index = tvm.tirx.const(self._index_of(tensor), "int64")
        return relax.call_pure_packed(FUNCTION, index, ty_args=constant.ty)

    def _index_of(self, tensor: Any) -> int:
        data = (array := tensor.numpy()).reshape(-1).view("uint8")
        key = array.shape, str(tensor.dtype), hashlib.sha256(data).digest()
        if key not in self._indices:
            self._indices[key] = len(self._tensors)
            self._add(data, array.shape, tensor.dtype)
        return self._indices[key]

    def _add(self, data: Any, shape: tuple[int, ...], dtype: Any) -> None:
        with self._data.open("ab") as file:
            file.write(bytes(-file.tell() % ALIGNMENT))
            self._starts.append(start := file.tell())
            file.write(data)
        name = f"shape_{len(self._shapes)}"
        self._shapes.append(f"static int64_t {name}[] = {{{', '.join(map(str, shape))}}};")
        kind = f"{{{dtype.type_code}, {dtype.bits}, {dtype.lanes}}}"
        self._tensors.append(
            f"{{{{tunery_weights + {start}, {{kDLCPU, 0}}, {len(shape)}, {kind}, {name}}}}}"
        )
