// The little that the operators use of ONNX Runtime's C API, as of its version 17.
// That API is a table of functions which only grows at its end, so a function's place names it.

#include <stddef.h>
#include <stdint.h>

enum { API_VERSION = 17, STATUS_FAILED = 1, STATUS_BAD_ARGUMENT = 2 };

// Each function's name, place, result and parameters.
#define API_FUNCTIONS(X)                                                    \
  X(CreateStatus, 0, void*, int, const char*)                               \
  X(CreateCustomOpDomain, 26, void*, const char*, void**)                   \
  X(CustomOpDomain_Add, 27, void*, void*, const void*)                      \
  X(AddCustomOpDomain, 28, void*, void*, void*)                             \
  X(GetTensorMutableData, 51, void*, void*, void**)                         \
  X(GetDimensionsCount, 61, void*, const void*, size_t*)                    \
  X(GetDimensions, 62, void*, const void*, int64_t*, size_t)                \
  X(GetTensorTypeAndShape, 65, void*, const void*, void**)                  \
  X(KernelContext_GetInput, 90, void*, const void*, size_t, void**)         \
  X(KernelContext_GetOutput, 91, void*, void*, size_t, const int64_t*, size_t, void**) \
  X(ReleaseTensorTypeAndShapeInfo, 99, void, void*)                         \
  X(KernelContext_ParallelFor, 274, void*, const void*, void (*)(void*, size_t), size_t, size_t, void*)

typedef struct {
  void* const* (*GetApi)(uint32_t version);
} ApiBase;

typedef struct CustomOp CustomOp;
struct CustomOp {
  uint32_t version;
  void* CreateKernel;
  const char* (*GetName)(const CustomOp*);
  const char* (*GetExecutionProviderType)(const CustomOp*);
  int (*GetInputType)(const CustomOp*, size_t);
  size_t (*GetInputTypeCount)(const CustomOp*);
  int (*GetOutputType)(const CustomOp*, size_t);
  size_t (*GetOutputTypeCount)(const CustomOp*);
  void* KernelCompute;
  void (*KernelDestroy)(void* kernel);
  int (*GetInputCharacteristic)(const CustomOp*, size_t);
  int (*GetOutputCharacteristic)(const CustomOp*, size_t);
  int (*GetInputMemoryType)(const CustomOp*, size_t);
  void* GetVariadicInputMinArity;
  void* GetVariadicInputHomogeneity;
  void* GetVariadicOutputMinArity;
  void* GetVariadicOutputHomogeneity;
  void* (*CreateKernelV2)(const CustomOp*, const void* api, const void* info, void** kernel);
  void* (*KernelComputeV2)(void* kernel, void* context);
  void* InferOutputShapeFn;
  void* GetStartVersion;
  void* GetEndVersion;
};
