// Prints ONNX Runtime's version, and a compiled model's first output for the tokens 0 to 39.

#include <onnxruntime_cxx_api.h>

#include <iostream>
#include <numeric>
#include <type_traits>

namespace own {
#include "ort_api.h"
}

// Tunery declares every handle as a plain pointer, and an enum as an int.
template <typename T>
using Plain = std::conditional_t<std::is_pointer_v<T>, void*, std::conditional_t<std::is_enum_v<T>, int, T>>;
template <typename Result, typename... Parameters>
auto plain(Result (*)(Parameters...)) -> Plain<Result> (*)(Plain<Parameters>...);
template <typename A, typename B>
constexpr bool are_alike = std::is_same_v<decltype(plain(A{})), decltype(plain(B{}))>;

#define SAME_FUNCTION(name, place, result, ...)                  \
  static_assert(offsetof(OrtApi, name) == place * sizeof(void*)); \
  static_assert(are_alike<decltype(OrtApi::name), result (*)(__VA_ARGS__)>);
API_FUNCTIONS(SAME_FUNCTION)

#define SAME_PLACE(name) static_assert(offsetof(OrtCustomOp, name) == offsetof(own::CustomOp, name));
#define SAME_FIELD(name) \
  SAME_PLACE(name) static_assert(are_alike<decltype(OrtCustomOp::name), decltype(own::CustomOp::name)>);
SAME_FIELD(GetName) SAME_FIELD(GetExecutionProviderType) SAME_FIELD(KernelDestroy)
SAME_FIELD(GetInputType) SAME_FIELD(GetInputTypeCount) SAME_FIELD(GetInputCharacteristic)
SAME_FIELD(GetOutputType) SAME_FIELD(GetOutputTypeCount) SAME_FIELD(GetOutputCharacteristic)
SAME_FIELD(GetInputMemoryType) SAME_FIELD(CreateKernelV2) SAME_FIELD(KernelComputeV2)
SAME_PLACE(GetEndVersion)
static_assert(offsetof(OrtApiBase, GetApi) == offsetof(own::ApiBase, GetApi));
static_assert(int{own::STATUS_FAILED} == ORT_FAIL && int{own::STATUS_BAD_ARGUMENT} == ORT_INVALID_ARGUMENT);
static_assert(INPUT_OUTPUT_REQUIRED == 0 && OrtMemTypeDefault == 0);

int main(int, char** arguments) {
  std::string folder = arguments[1];
  Ort::Env environment;
  Ort::SessionOptions options;
  options.RegisterCustomOpsLibrary((folder + "/kernels.so").c_str());
  Ort::Session session(environment, (folder + "/model.onnx").c_str(), options);
  int64_t ids[40], shape[] = {1, 40};
  std::iota(ids, ids + 40, 0);
  auto memory = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
  auto input = Ort::Value::CreateTensor(memory, ids, 40, shape, 2);
  const char *input_name = "ids", *output_name = "y";
  auto outputs = session.Run(Ort::RunOptions(), &input_name, &input, 1, &output_name, 1);
  std::cout << Ort::GetVersionString();
  for (size_t i = 0; i < outputs[0].GetTensorTypeAndShapeInfo().GetElementCount(); i++)
    std::cout << ' ' << outputs[0].GetTensorData<float>()[i];
}
