/* Run a model once:  example MODEL [[SHAPE=]INPUT...] [OUTPUT...]

   Each file holds a tensor's bytes, as NumPy's tofile writes them. An input without a file is zeros.
   A SHAPE is written as 2x3x320x480. By default it is the smallest that the model takes.
   A server would give pointers to the GPU and a stream of its own, with a context for each thread.

   cmake -B build && cmake --build build && build/example ../model.so
   cc example.c -o example $(PKG_CONFIG_PATH=$PWD/../lib/pkgconfig pkg-config --cflags --libs tvmtc) */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tvmtc.h>

static void fail(const char* problem, const char* subject) {
  fprintf(stderr, "%s%s\n", problem, subject);
  exit(1);
}

static void check(tvmtc_status status) {
  if (status != TVMTC_OK) fail(tvmtc_last_error(), "");
}

static void* zeros(size_t count, size_t bytes) {
  void* memory = calloc(count + 1, bytes);
  if (!memory) fail("out of memory", "");
  return memory;
}

static size_t elements_of(const tvmtc_tensor* x) {
  size_t elements = 1;
  for (int axis = 0; axis < x->rank; axis++) elements *= (size_t)x->shape[axis];
  return elements;
}

/* It takes any SHAPE= off the word. */
static int64_t* input_shape(const tvmtc_tensor_info* info, char** word) {
  int64_t* shape = memcpy(zeros((size_t)info->rank, sizeof *shape), info->min_shape, info->rank * sizeof *shape);
  if (!*word || (*word)[strspn(*word, "0123456789x")] != '=') return shape;
  for (int axis = 0; axis < info->rank; axis++) {
    shape[axis] = strtoll(*word, word, 10);
    if (*(*word)++ != (axis + 1 < info->rank ? 'x' : '=')) fail("give one size for each axis of ", info->name);
  }
  return shape;
}

static void allocate(tvmtc_tensor* x, const tvmtc_tensor_info* info, const char* role) {
  x->data = zeros(elements_of(x), info->element_bytes);
  printf("%s %s:", role, info->name);
  for (int axis = 0; axis < x->rank; axis++) printf(" %lld", (long long)x->shape[axis]);
  printf(" %s\n", x->dtype);
  if (info->shape_output >= 0) printf("  at most; its shape is in output %d\n", info->shape_output);
}

static void release(tvmtc_tensor* tensors, int count) {
  while (count--) free(tensors[count].data), free((void*)tensors[count].shape);
  free(tensors);
}

int main(int count, char** words) {
  if (count < 2) fail("usage: example MODEL [[SHAPE=]INPUT...] [OUTPUT...]", "");
  tvmtc_model* model;
  tvmtc_context* context;
  check(tvmtc_model_load(words[1], 0, &model));
  check(tvmtc_context_create(model, &context));

  const tvmtc_model_info* info = tvmtc_model_describe(model);
  printf("%s for the %s, batches %d to %d\n", info->name, info->card, info->min_batch, info->max_batch);
  tvmtc_tensor* inputs = zeros((size_t)info->input_count, sizeof *inputs);
  tvmtc_tensor* outputs = zeros((size_t)info->output_count, sizeof *outputs);
  char** name = words + 2;
  for (int at = 0; at < info->input_count; at++, name += *name != NULL) {
    const tvmtc_tensor_info* x = &info->inputs[at];
    inputs[at] = (tvmtc_tensor){NULL, x->dtype, x->rank, input_shape(x, name), .on_host = 1};
  }
  for (int at = 0; at < info->output_count; at++) {
    const tvmtc_tensor_info* y = &info->outputs[at];
    int64_t* shape = zeros((size_t)y->rank, sizeof *shape);
    check(tvmtc_model_output_shape(model, inputs, info->input_count, at, shape));
    outputs[at] = (tvmtc_tensor){NULL, y->dtype, y->rank, shape, .on_host = 1};
  }
  for (int at = 0; at < info->input_count; at++) allocate(&inputs[at], &info->inputs[at], "input");
  for (int at = 0; at < info->output_count; at++) allocate(&outputs[at], &info->outputs[at], "output");

  name = words + 2;
  for (int at = 0; at < info->input_count && *name; at++, name++) {
    FILE* file = fopen(*name, "rb");
    size_t bytes = elements_of(&inputs[at]) * info->inputs[at].element_bytes;
    if (!file || fread(inputs[at].data, 1, bytes, file) != bytes || fgetc(file) != EOF)
      fail("cannot read a tensor of that size from ", *name);
    fclose(file);
  }

  check(tvmtc_context_run(context, inputs, info->input_count, outputs, info->output_count, NULL));

  for (int at = 0; at < info->output_count && *name; at++, name++) {
    FILE* file = fopen(*name, "wbx");
    size_t bytes = elements_of(&outputs[at]) * info->outputs[at].element_bytes;
    if (!file || fwrite(outputs[at].data, 1, bytes, file) != bytes || fclose(file))
      fail("cannot write the new file ", *name);
  }
  puts("ok");
  release(inputs, info->input_count);
  release(outputs, info->output_count);
  tvmtc_context_free(context);
  tvmtc_model_free(model);
  return 0;
}
