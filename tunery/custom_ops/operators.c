// Runs a model's parts as ONNX Runtime's custom operators, and gives their kernels what TVM's
// runtime would: threads, scratch memory and a place for an error.
//
// The generated file parts.h has each part's tables. Each part has two operators: one runs it, and
// one says whether it should be run on these inputs.

#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tvm/ffi/c_api.h>

#include "ort_api.h"

enum { ALIGNMENT = 64, KEPT_BLOCKS = 32, MESSAGE_BYTES = 1024 };
enum Home { INPUT, OUTPUT, WEIGHT, SLOT };

typedef struct {
  enum Home home;
  int64_t place;  // an argument's or a slot's number, or an offset among the weights
  DLDataType dtype;
  int rank, shape;  // the shape is a place among the part's extents
} Tensor;

typedef struct {
  int tensor, type;  // the type as ONNX numbers it
} Port;

// With no kernel, it copies its first argument to its second.
typedef struct {
  TVMFFISafeCallType kernel;
  int first, count;  // of its arguments. A negative one is ~ the place of an extent.
} Step;

typedef struct {
  const char* names[2];
  char* weights;
  int inputs, outputs, sizes, extents, tensors, slots, steps, races;
  const Port* ports;      // the inputs, and then the outputs
  const int64_t* ranges;  // for each size: an input, its axis, the lowest and the highest
  void (*find_extents)(const int64_t* sizes, int64_t* extents);
  const Tensor* tensor;
  const Step* step;
  const int* arguments;
  const int64_t* race;  // for each: the sizes, and whether the part won
} Part;

#include "parts.h"  // the parts, the weights, and the names in capitals that are not here

static void* const* api;
#define DECLARE(name, place, result, ...) \
  typedef result (*name##Function)(__VA_ARGS__); \
  enum { name##Place = place };
API_FUNCTIONS(DECLARE)
#define ORT(name) ((name##Function)api[name##Place])
#define OR_RETURN(call) \
  for (void* status = call; status;) return status

// Memory that is kept for the next call. A block's first bytes hold its size.

static void* grown(void* block, size_t bytes) {
  if (block && *(size_t*)block >= bytes) return block;
  free(block);
  if (posix_memalign(&block, ALIGNMENT, bytes + ALIGNMENT)) return NULL;
  *(size_t*)block = bytes;
  return block;
}

// Kernels free their scratch in the reverse order, so each thread keeps a stack of blocks.
typedef struct {
  void* blocks[KEPT_BLOCKS];
  int count;
} Scratch;

static pthread_key_t scratch_key;

static void free_scratch(void* own) {
  for (Scratch* scratch = own; scratch->count;) free(scratch->blocks[--scratch->count]);
  free(own);
}

__attribute__((constructor)) static void make_key(void) {
  pthread_key_create(&scratch_key, free_scratch);
}

static void* take_scratch(int device, int id, uint64_t bytes, int code, int bits) {
  Scratch* scratch = pthread_getspecific(scratch_key);
  char* block = grown(scratch && scratch->count ? scratch->blocks[--scratch->count] : NULL, bytes);
  return block ? block + ALIGNMENT : NULL;
}

static int return_scratch(int device, int id, void* data) {
  Scratch* scratch = pthread_getspecific(scratch_key);
  if (!scratch) pthread_setspecific(scratch_key, scratch = calloc(1, sizeof *scratch));
  if (scratch && scratch->count < KEPT_BLOCKS)
    scratch->blocks[scratch->count++] = (char*)data - ALIGNMENT;
  else
    free((char*)data - ALIGNMENT);
  return 0;
}

// One call of an operator. Its kernels find it through their thread.

typedef struct {
  void* context;
  atomic_int has_failed;
  char message[MESSAGE_BYTES];
} Call;

static _Thread_local Call* current;

void TVMFFIErrorSetRaisedFromCStrParts(const char* kind, const char** parts, int32_t count) {
  if (atomic_exchange(&current->has_failed, 1)) return;
  for (int i = 0, used = current->message[0] = 0; i < count && used < MESSAGE_BYTES; i++)
    used += snprintf(current->message + used, MESSAGE_BYTES - used, "%s", parts[i] ? parts[i] : "");
}

void TVMFFIErrorSetRaisedFromCStr(const char* kind, const char* message) {
  TVMFFIErrorSetRaisedFromCStrParts(kind, &message, 1);
}

typedef struct {
  void* barrier;
  int32_t tasks;
} Group;

typedef struct {
  int (*body)(int task, Group*, void* data);
  void* data;
  Call* call;
} Loop;

static void run_task(void* own, size_t task) {
  Loop* loop = own;
  Call* outer = current;
  current = loop->call;
  if (loop->body(task, &(Group){NULL, TASKS}, loop->data))
    TVMFFIErrorSetRaisedFromCStr("", "a kernel has run out of memory");
  current = outer;
}

static int run_in_parallel(int (*body)(int, Group*, void*), void* data, int tasks) {
  Loop loop = {body, data, current};
  void* status = ORT(KernelContext_ParallelFor)(current->context, run_task, TASKS, 0, &loop);
  return status || current->has_failed ? -1 : 0;
}

void* __TVMBackendAllocWorkspace = take_scratch;
void* __TVMBackendFreeWorkspace = return_scratch;
void* __TVMBackendParallelLaunch = run_in_parallel;

// The operators.

typedef struct {
  CustomOp base;
  const Part* part;
  int is_guard;
} Operator;

typedef struct {
  const Operator* operator;
  _Atomic(void*) arenas[KEPT_BLOCKS];  // with no lock, which a fork could leave held
} Kernel;

static size_t bytes_of(const Tensor* tensor, const int64_t* extents) {
  size_t bytes = (tensor->dtype.bits + 7) / 8;
  for (int axis = 0; axis < tensor->rank; axis++) bytes *= extents[tensor->shape + axis];
  return bytes;
}

// Sets `fits` if the inputs have shapes that the part was built for, and then fills in the rest.
static void* read_inputs(const Part* part, void* context, void** data, int64_t* sizes,
                         int64_t* extents, int* fits) {
  int64_t shapes[part->inputs + 1][MOST_AXES];
  *fits = 0;
  for (int i = 0; i < part->inputs; i++) {
    void *value, *info;
    size_t rank;
    OR_RETURN(ORT(KernelContext_GetInput)(context, i, &value));
    OR_RETURN(ORT(GetTensorMutableData)(value, &data[i]));
    OR_RETURN(ORT(GetTensorTypeAndShape)(value, &info));
    ORT(GetDimensionsCount)(info, &rank);
    ORT(GetDimensions)(info, shapes[i], rank < MOST_AXES ? rank : MOST_AXES);
    ORT(ReleaseTensorTypeAndShapeInfo)(info);
    if (rank != part->tensor[part->ports[i].tensor].rank) return NULL;
  }
  for (int i = 0; i < part->sizes; i++) {
    const int64_t* range = part->ranges + 4 * i;
    sizes[i] = shapes[range[0]][range[1]];
    if (sizes[i] < range[2] || sizes[i] > range[3]) return NULL;
  }
  part->find_extents(sizes, extents);
  for (int i = 0; i < part->inputs; i++) {
    const Tensor* input = &part->tensor[part->ports[i].tensor];
    if (memcmp(shapes[i], extents + input->shape, input->rank * sizeof *extents)) return NULL;
  }
  *fits = 1;
  return NULL;
}

// Whether the part won its race at the sizes that are nearest to these, by their ratios.
static int would_win(const Part* part, const int64_t* sizes) {
  double least = INFINITY;
  int wins = 1;
  for (int i = 0; i < part->races; i++) {
    const int64_t* race = part->race + i * (part->sizes + 1);
    double distance = 0;
    for (int at = 0; at < part->sizes; at++) distance += fabs(log((sizes[at] + 1.) / (race[at] + 1)));
    if (distance < least) least = distance, wins = race[part->sizes];
  }
  return wins;
}

static int run_steps(const Part* part, char** homes[], int64_t* extents) {
  for (const Step* step = part->step; step < part->step + part->steps; step++) {
    TVMFFIAny arguments[MOST_ARGUMENTS] = {0}, result = {0};
    DLTensor tensors[MOST_ARGUMENTS];
    const int* listed = part->arguments + step->first;
    for (int i = 0; i < step->count; i++) {
      if (listed[i] < 0) {
        arguments[i].type_index = kTVMFFIInt, arguments[i].v_int64 = extents[~listed[i]];
        continue;
      }
      const Tensor* own = &part->tensor[listed[i]];
      char* data = own->home == WEIGHT ? part->weights + own->place : homes[own->home][own->place];
      // An empty tensor may have no address, and kernels insist on one.
      tensors[i] = (DLTensor){data ? data : part->weights, {kDLCPU, 0}, own->rank, own->dtype,
                              extents + own->shape};
      arguments[i].type_index = kTVMFFIDLTensorPtr, arguments[i].v_ptr = &tensors[i];
    }
    if (!step->kernel)
      memcpy(tensors[1].data, tensors[0].data, bytes_of(&part->tensor[listed[0]], extents));
    else if (step->kernel(NULL, arguments, step->count, &result))
      return -1;
  }
  return 0;
}

static void* run_part(Kernel* kernel, void* context, char** inputs, int64_t* extents) {
  const Part* part = kernel->operator->part;
  char *outputs[part->outputs], *slots[part->slots + 1], *arena = NULL;
  for (int i = 0; i < part->outputs; i++) {
    const Tensor* own = &part->tensor[part->ports[part->inputs + i].tensor];
    void* value;
    OR_RETURN(ORT(KernelContext_GetOutput)(context, i, extents + own->shape, own->rank, &value));
    OR_RETURN(ORT(GetTensorMutableData)(value, (void**)&outputs[i]));
  }
  size_t needs[part->slots + 1], total = 0;
  memset(needs, 0, sizeof needs);
  for (const Tensor* own = part->tensor; own < part->tensor + part->tensors; own++) {
    if (own->home != SLOT) continue;
    size_t bytes = (bytes_of(own, extents) + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    if (bytes > needs[own->place]) total += bytes - needs[own->place], needs[own->place] = bytes;
  }
  for (int i = 0; i < KEPT_BLOCKS && !arena; i++) arena = atomic_exchange(&kernel->arenas[i], NULL);
  if (!(arena = grown(arena, total)))
    return ORT(CreateStatus)(STATUS_FAILED, "there is no memory for the model's tensors");
  slots[0] = arena + ALIGNMENT;
  for (int i = 0; i < part->slots; i++) slots[i + 1] = slots[i] + needs[i];

  Call call = {context, 0, "a kernel has run out of memory"}, *outer = current;
  current = &call;
  int has_failed = run_steps(part, (char**[]){inputs, outputs, NULL, slots}, extents);
  current = outer;
  for (int i = 0; i < KEPT_BLOCKS && arena; i++) arena = atomic_exchange(&kernel->arenas[i], arena);
  free(arena);
  return has_failed ? ORT(CreateStatus)(STATUS_BAD_ARGUMENT, call.message) : NULL;
}

static void* compute(void* own, void* context) {
  Kernel* kernel = own;
  const Part* part = kernel->operator->part;
  void *inputs[part->inputs + 1], *value, *flag;
  int64_t sizes[part->sizes + 1], extents[part->extents + 1];
  int fits;
  OR_RETURN(read_inputs(part, context, inputs, sizes, extents, &fits));
  if (kernel->operator->is_guard) {
    OR_RETURN(ORT(KernelContext_GetOutput)(context, 0, NULL, 0, &value));
    OR_RETURN(ORT(GetTensorMutableData)(value, &flag));
    *(char*)flag = fits && has_instructions() && would_win(part, sizes);
    return NULL;
  }
  if (!has_instructions())
    return ORT(CreateStatus)(STATUS_FAILED, "the model was compiled for a CPU with instructions "
                                            "that this one lacks, so compile it on this machine");
  if (!fits) return ORT(CreateStatus)(STATUS_BAD_ARGUMENT, "the inputs have other shapes");
  return run_part(kernel, context, (char**)inputs, extents);
}

static void* create(const CustomOp* operator, const void* table, const void* info, void** made) {
  Kernel* kernel = *made = calloc(1, sizeof *kernel);
  if (!kernel) return ORT(CreateStatus)(STATUS_FAILED, "there is no memory for an operator");
  kernel->operator = (const Operator*)operator;
  return NULL;
}

static void destroy(void* own) {
  for (int i = 0; i < KEPT_BLOCKS; i++) free(((Kernel*)own)->arenas[i]);
  free(own);
}

enum { BOOL_TYPE = 9 };
#define SELF ((const Operator*)self)
static const char* name_of(const CustomOp* self) { return SELF->part->names[SELF->is_guard]; }
static const char* provider_of(const CustomOp* self) { return "CPUExecutionProvider"; }
static size_t input_count(const CustomOp* self) { return SELF->part->inputs; }
static size_t output_count(const CustomOp* self) { return SELF->is_guard ? 1 : SELF->part->outputs; }
static int input_type(const CustomOp* self, size_t i) { return SELF->part->ports[i].type; }
static int output_type(const CustomOp* self, size_t i) {
  return SELF->is_guard ? BOOL_TYPE : SELF->part->ports[SELF->part->inputs + i].type;
}
// Zero stands for a required argument, and for the usual memory.
static int usual(const CustomOp* self, size_t i) { return 0; }

static Operator operators[2 * PARTS + 1];

__attribute__((constructor)) static void make_operators(void) {
  CustomOp base = {
      API_VERSION, .GetName = name_of, .GetExecutionProviderType = provider_of,
      .GetInputType = input_type, .GetInputTypeCount = input_count,
      .GetOutputType = output_type, .GetOutputTypeCount = output_count,
      .GetInputCharacteristic = usual, .GetOutputCharacteristic = usual, .GetInputMemoryType = usual,
      .CreateKernelV2 = create, .KernelComputeV2 = compute, .KernelDestroy = destroy};
  for (int i = 0; i < 2 * PARTS; i++) operators[i] = (Operator){base, parts[i / 2], i % 2};
}

// The domain must outlive every session that is made from these options, so it is never freed.
void* RegisterCustomOps(void* options, const ApiBase* base) {
  void* const* own = base->GetApi(API_VERSION);
  if (!own)
    return ((CreateStatusFunction)base->GetApi(1)[CreateStatusPlace])(
        STATUS_FAILED, "a model from Tunery needs a later ONNX Runtime");
  void* domain;
  api = own;
  OR_RETURN(ORT(CreateCustomOpDomain)(DOMAIN, &domain));
  for (int i = 0; i < 2 * PARTS; i++) OR_RETURN(ORT(CustomOpDomain_Add)(domain, &operators[i]));
  return ORT(AddCustomOpDomain)(options, domain);
}
