/* Run a library that `tvmtc export` wrote. Any thread may call any function, and keeps its current CUDA context. */
#ifndef TVMTC_H
#define TVMTC_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef struct tvmtc_model tvmtc_model;     /* kernels and weights, on one GPU */
typedef struct tvmtc_context tvmtc_context; /* memory and CUDA graphs, for one caller */

/* After any error but a fault in a kernel, models and contexts stay usable. */
typedef enum {
  TVMTC_OK = 0,
  TVMTC_INVALID_ARGUMENT = 1, /* such as a tensor of the wrong type, shape or device */
  TVMTC_INVALID_LIBRARY = 2,  /* it is missing, damaged or too new */
  TVMTC_WRONG_GPU = 3,        /* there is none, its driver is too old, or the library has no kernels for it */
  TVMTC_OUT_OF_MEMORY = 4,
  TVMTC_FAILED = 5
} tvmtc_status;

typedef struct {
  const char* name;
  const char* dtype; /* as NumPy names it: "float32", "float16", "uint8" */
  size_t element_bytes;
  int rank;
  const int64_t *min_shape, *max_shape; /* at the smallest shape of the model's range, and the most of each */
  int64_t rows_per_sample;              /* shape[0] is the batch times this; 0 if it does not follow the batch */
  /* -1, unless this is an output whose size depends on the data. Then its shape here is only its room. Its elements
     come first, and the int64 output with this index has its true shape. A negative length there says that the data
     passed a bound of the export. */
  int shape_output;
  const int64_t* shape_step; /* each size of an input is a multiple of this */
} tvmtc_tensor_info;

typedef struct {
  const char* name;
  const char* card; /* whose kernels were picked for this GPU */
  int min_batch, max_batch;
  int input_count, output_count;
  const tvmtc_tensor_info *inputs, *outputs;
} tvmtc_model_info;

/* Contiguous, in row-major order, at any alignment. */
typedef struct {
  void* data; /* NULL skips an output */
  const char* dtype;
  int rank;
  const int64_t* shape;
  int on_host; /* 0 for a pointer to the model's GPU */
} tvmtc_tensor;

/* The cause of this thread's last error. It is valid until the next one. */
const char* tvmtc_last_error(void);

/* `device` numbers the visible GPUs from 0. A library is native code: load only ones that you trust. */
tvmtc_status tvmtc_model_load(const char* path, int device, tvmtc_model** model);
/* It is valid until the model is freed. */
const tvmtc_model_info* tvmtc_model_describe(const tvmtc_model* model);
/* Write the shape of an output, `rank` numbers, for inputs of these shapes and types. Their data is not needed. */
tvmtc_status tvmtc_model_output_shape(const tvmtc_model* model, const tvmtc_tensor* inputs, int input_count, int output,
                                      int64_t* shape);
/* Its contexts go on working. NULL is ignored. */
void tvmtc_model_free(tvmtc_model* model);

/* It takes the memory that the largest call will need. The weights stay the model's. */
tvmtc_status tvmtc_context_create(const tvmtc_model* model, tvmtc_context** context);
/* Queue one run on `stream`, a cudaStream_t or CUstream that is not being captured. The tensors are in the order of
   tvmtc_model_info. It waits only if a tensor is on the host. Keep the others' memory until the stream gets there.
   A new image size makes a CUDA graph, of which a context keeps the last 128; any other call allocates nothing.
   Calls to one context run in turn, on whichever threads and streams. */
tvmtc_status tvmtc_context_run(tvmtc_context* context, const tvmtc_tensor* inputs, int input_count,
                               const tvmtc_tensor* outputs, int output_count, void* stream);
/* It waits for the context's work. NULL is ignored. */
void tvmtc_context_free(tvmtc_context* context);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
