"""Kernels that misbehave on purpose, as real shared libraries."""

import subprocess

from tvm_ffi import libinfo

from tunery.workers.binary import Binary

# Arguments are (x, y, out), or (a, b, out) for a product.
TEMPLATE = """
#include <tvm/ffi/c_api.h>
static float* data(const TVMFFIAny* argument) {
  return (argument->type_index == kTVMFFITensor
      ? (DLTensor*)((char*)argument->v_obj + sizeof(TVMFFIObject))
      : (DLTensor*)argument->v_ptr)->data;
}
int __tvm_ffi_main(void* self, const TVMFFIAny* arguments, int count, TVMFFIAny* result) {
  float *x = data(arguments), *y = data(arguments + 1), *out = data(arguments + 2);
  static int calls;
  ++calls;
  %s
  return 0;
}
int __tvm_ffi_pack(void* self, const TVMFFIAny* arguments, int count, TVMFFIAny* result) {
  float *plain = data(arguments), *packed = data(arguments + 1);
  %s
  return 0;
}
"""

SEGFAULT = "*(volatile int*)8 = 1;"
HANG = 'for (;;) __asm__ volatile("");'


def compile_kernel(folder, body, pack="", packed=None):
    source, library = folder / "planted.c", folder / "planted.so"
    source.write_text(TEMPLATE % (body, pack))
    includes = [f"-I{libinfo.find_include_path()}", f"-I{libinfo.find_dlpack_include_path()}"]
    subprocess.run(["cc", "-O1", "-shared", "-fPIC", *includes, source, "-o", library], check=True)
    return Binary(library.read_bytes(), packed or {}).encode()
