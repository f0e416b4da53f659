// Calls a kernel or a model that Tunery has built, with no Python.
//
//   call_from_cpp kernel kernel.so M N K    a float32 matmul, from `tunery download --kernel`
//   call_from_cpp model model.so ROWS WIDTH a model with one float32 input, from build_model.py
//
// Both fill their inputs with 1, 2, 3, ... over 100, and print the first output.
//
// A program of your own needs one virtual machine for each thread, and must fork before its first
// call. To build this, set FFI and TVM to the folders of the packages tvm_ffi and tvm, and run:
//
//   c++ -std=c++17 call_from_cpp.cpp -I$FFI/include -L$FFI/lib -L$TVM/lib -Wl,-rpath,$FFI/lib
//     -Wl,-rpath,$TVM/lib -Wl,--no-as-needed -ltvm_ffi -ltvm_runtime
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/module.h>
#include <tvm/ffi/function.h>

#include <cstdlib>
#include <iostream>
#include <string>

namespace ffi = tvm::ffi;

// Kernels need data that starts at a multiple of 64 bytes.
struct AlignedMemory {
  void AllocData(DLTensor* tensor) {
    tensor->data = std::aligned_alloc(64, (ffi::GetDataSize(*tensor) / 64 + 1) * 64);
  }
  void FreeData(DLTensor* tensor) { std::free(tensor->data); }
};

ffi::Tensor Matrix(int64_t rows, int64_t columns) {
  auto tensor = ffi::Tensor::FromNDAlloc(AlignedMemory(), ffi::Shape({rows, columns}),
                                         DLDataType{kDLFloat, 32, 1}, DLDevice{kDLCPU, 0});
  for (int64_t i = 0; i < tensor.numel(); i++) {
    static_cast<float*>(tensor.data_ptr())[i] = (i + 1) / 100.0f;
  }
  return tensor;
}

// A kernel writes its result into its last argument.
ffi::Tensor CallKernel(ffi::Module library, int64_t m, int64_t n, int64_t k) {
  ffi::Tensor out = Matrix(m, n);
  library->GetFunction("main").value()(Matrix(m, k), Matrix(k, n), out);
  return out;
}

// A model runs in TVM's virtual machine. Make that once, and call `main` as often as you like.
ffi::Module StartModel(ffi::Module library) {
  auto machine = library->GetFunction("vm_load_executable").value()().cast<ffi::Module>();
  const int pooled_allocator = 2;
  machine->GetFunction("vm_initialization").value()(int{kDLCPU}, 0, pooled_allocator);
  return machine;
}

void Print(ffi::Tensor tensor) {
  for (int64_t i = 0; i < tensor.numel(); i++) {
    std::cout << static_cast<float*>(tensor.data_ptr())[i] << "\n";
  }
}

int main(int count, char** words) {
  const std::string kind = count > 1 ? words[1] : "";
  if (!(kind == "kernel" && count == 6) && !(kind == "model" && count == 5)) {
    std::cerr << "usage: kernel kernel.so M N K, or model model.so ROWS WIDTH\n";
    return 2;
  }
  const int64_t first = std::atoll(words[3]), second = std::atoll(words[4]);
  // It must outlive every tensor and error that comes from it.
  ffi::Optional<ffi::Module> library;
  try {
    library = ffi::Module::LoadFromFile(words[2]);
    if (kind == "kernel") {
      Print(CallKernel(*library, first, second, std::atoll(words[5])));
      return 0;
    }
    ffi::Module machine = StartModel(*library);
    ffi::Any result = machine->GetFunction("main").value()(Matrix(first, second));
    // A model with several outputs gives an array of them.
    auto outputs = result.as<ffi::Array<ffi::Tensor>>();
    Print(outputs ? (*outputs)[0] : result.cast<ffi::Tensor>());
  } catch (const ffi::Error& error) {
    std::cerr << error.kind() << ": " << error.message() << "\n";
    return 1;
  }
}
