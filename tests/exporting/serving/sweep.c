/* Run a model of one input, with four axes, at every shape that it takes:  sweep MODEL INPUT

   That is more shapes than a context keeps graphs for. The first is then run again. It prints how many there were. */
#include <assert.h>
#include <stdio.h>
#include <string.h>
#include <tvmtc.h>

#define OK(call) assert((call) == 0)
#define ROOM 32768

static tvmtc_model* model;
static tvmtc_context* context;
static char input[ROOM], first[ROOM], again[ROOM], others[ROOM];

static void run(const int64_t* shape, char* result) {
  const tvmtc_model_info* info = tvmtc_model_describe(model);
  int64_t sizes[4];
  tvmtc_tensor x = {input, info->inputs->dtype, 4, shape, 1}, y[2] = {{result, info->outputs->dtype, 4, sizes, 1}};
  OK(tvmtc_model_output_shape(model, &x, 1, 0, sizes));
  OK(tvmtc_context_run(context, &x, 1, y, 2, NULL));
}

int main(int count, char** words) {
  assert(count == 3 && fread(input, 1, ROOM, fopen(words[2], "rb")));
  OK(tvmtc_model_load(words[1], 0, &model));
  OK(tvmtc_context_create(model, &context));
  const tvmtc_tensor_info* x = tvmtc_model_describe(model)->inputs;
  int64_t shape[4];
  memcpy(shape, x->min_shape, sizeof shape);
  int shapes = 0;
  for (int axis = 0; axis < 4;) {
    run(shape, shapes++ ? others : first);
    for (axis = 0; axis < 4 && (shape[axis] += x->shape_step[axis]) > x->max_shape[axis]; axis++)
      shape[axis] = x->min_shape[axis];
  }
  run(shape, again);
  OK(memcmp(first, again, ROOM));
  printf("%d shapes, %d row for each sample\n", shapes, (int)x->rows_per_sample);
  tvmtc_context_free(context);
  tvmtc_model_free(model);
  return 0;
}
