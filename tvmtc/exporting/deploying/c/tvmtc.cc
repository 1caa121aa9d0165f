// Models and contexts. As in context.py, a call copies its tensors in, replays a graph and copies out.
#include <list>
#include <mutex>

#include "library.h"
#include "program.h"

namespace tvmtc {
namespace {

std::recursive_mutex loading;  // TVM's loading and unloading of modules and kernels is not safe in threads
thread_local std::string last_error;
constexpr size_t MOST_GRAPHS = 128;  // of a range's shapes; the one that was used longest ago makes room

void require(bool condition, const char* message) {
  if (!condition) throw Failure{TVMTC_INVALID_ARGUMENT, message};
}

void require_tensors(const tvmtc_model_info& info, bool condition) {
  if (!condition)
    throw Failure{TVMTC_INVALID_ARGUMENT, "the model has " + std::to_string(info.input_count) + " input(s) and " +
                                              std::to_string(info.output_count) + " output(s)"};
}

template <class Body>
tvmtc_status reporting(const Body& body) {
  try {
    body();
    return TVMTC_OK;
  } catch (const Failure& failure) {
    last_error = failure.message;
    return failure.status;
  } catch (const std::bad_alloc&) {
    last_error = "out of memory";
    return TVMTC_OUT_OF_MEMORY;
  } catch (const ffi::Error& error) {  // TVM tells what the driver refused only in words
    last_error = error.message().substr(0, error.message().find('\n'));
    if (last_error.find("OUT_OF_MEMORY") != last_error.npos) return TVMTC_OUT_OF_MEMORY;
    return last_error.find("dynamic shared memory size") == last_error.npos ? TVMTC_FAILED : TVMTC_WRONG_GPU;
  } catch (const std::exception& error) {
    last_error = error.what();
    return TVMTC_FAILED;
  }
}

struct Model {
  std::shared_ptr<Gpu> gpu;
  Description description;
  std::shared_ptr<ffi::Module> library;
  std::vector<Program> programs;  // from the smallest batch or band up
  Memory weights;
  bool loaded = false;  // its kernels have run once

  Model(std::shared_ptr<Gpu> on, const File& file, const std::vector<ffi::Any>& variants)
      : gpu(on), description(file.manifest, variants[0]), library(file.module()) {
    Recorder recorder(*library);
    for (const ffi::Any& variant : variants) programs.push_back(recorder.record(variant, description.symbols));
    weights = recorder.upload_weights();
  }
};

std::shared_ptr<Model> load(const std::string& path, int device) {
  File file(path);
  auto gpu = std::make_shared<Gpu>(device);
  std::lock_guard lock(loading);
  Guest guest(*gpu);
  return {new Model(gpu, file, variants_for(file.manifest, *gpu, path)), [gpu](Model* model) {
            std::lock_guard lock(loading);
            Guest guest(*gpu);
            delete model;
          }};
}

using Graph = Owned<CUgraphExec, cuGraphExecDestroy>;

template <class Body>
Graph capture(CUstream stream, const Body& body) {
  CUgraph graph = nullptr;
  DRIVER(cuStreamBeginCapture, stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
  try {
    body();
  } catch (...) {
    if (cuStreamEndCapture(stream, &graph) == CUDA_SUCCESS) cuGraphDestroy(graph);
    throw;
  }
  DRIVER(cuStreamEndCapture, stream, &graph);
  Owned<CUgraph, cuGraphDestroy> owner(graph);
  CUgraphExec executable;
  DRIVER(cuGraphInstantiate, &executable, graph, 0);
  return Graph(executable);
}

struct Captured {
  const Program* program;
  Values values;
  Graph graph;
};

}  // namespace
}  // namespace tvmtc

using namespace tvmtc;

struct tvmtc_model {
  std::shared_ptr<Model> shared;
};

struct tvmtc_context {
  std::shared_ptr<Model> model;
  Memory arena;
  Owned<CUstream, cuStreamDestroy> own;  // graphs are captured on it
  std::list<Captured> graphs;            // the last that was used comes first
  Owned<CUevent, cuEventDestroy> last;   // the end of the last call
  Values values;                         // of this call
  std::vector<size_t> bytes;             // of its inputs and outputs
  std::mutex turn;

  explicit tvmtc_context(std::shared_ptr<Model> of) : model(of), values(of->description.least) {
    size_t most = 0;
    for (const Program& program : model->programs) most = std::max(most, program.bytes);
    arena = allocate(most);
    bytes.resize(model->description.info.input_count + model->description.info.output_count);
    CUevent event;
    DRIVER(cuEventCreate, &event, CU_EVENT_DISABLE_TIMING);
    last.reset(event);
    CUstream stream;
    DRIVER(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
    own.reset(stream);
    std::lock_guard lock(loading);
    for (const Program& program : model->programs) {
      if (!model->loaded) {
        DRIVER(cuMemsetD8Async, CUdeviceptr(arena.get()), 0, program.bytes, stream);
        launch(program);
        DRIVER(cuStreamSynchronize, stream);
      }
      if (!program.ranged) graph_of(program);
    }
    model->loaded = true;
  }

  void run(const tvmtc_tensor* inputs, const tvmtc_tensor* outputs, CUstream stream) {
    const Description& described = model->description;
    const tvmtc_model_info& info = described.info;
    CUstreamCaptureStatus capturing;
    DRIVER(cuStreamIsCapturing, stream, &capturing);
    require(capturing == CU_STREAM_CAPTURE_STATUS_NONE, "this stream is being captured");
    std::lock_guard lock(turn);
    described.solve(inputs, values);
    bool on_host = false;
    int64_t elements = 0;
    for (int at = 0; at < info.input_count + info.output_count; at++) {
      bool input = at < info.input_count;
      const tvmtc_tensor& x = input ? inputs[at] : outputs[at - info.input_count];
      if (!input && !x.data) continue;
      size_t count = described.checked(x, at, values);
      described.require_data(x, at, *model->gpu);
      bytes[at] = count * described.tensors[at].element_bytes;
      elements += input * count, on_host |= x.on_host != 0;
    }
    const Program* program = model->programs.data();
    while (program->most < (program->ranged ? elements : described.copies.at(values))) program++;
    CUgraphExec graph = graph_of(*program);
    DRIVER(cuStreamWaitEvent, stream, last.get(), 0);
    try {
      queue(*program, graph, inputs, outputs, stream);
    } catch (...) {
      cuEventRecord(last.get(), stream);
      throw;
    }
    DRIVER(cuEventRecord, last.get(), stream);
    if (on_host) DRIVER(cuEventSynchronize, last.get());
  }

 private:
  CUdeviceptr address(const Place& x) const {
    return CUdeviceptr((x.weight ? model->weights : arena).get() + x.offset);
  }

  void launch(const Program& program) const {
    Guest guest(*model->gpu, own.get());
    program.launch(model->weights.get(), arena.get(), values, *model->gpu);
  }

  CUgraphExec graph_of(const Program& program) {
    auto serves = [&](const Captured& x) { return x.program == &program && (!program.ranged || x.values == values); };
    if (auto known = std::find_if(graphs.begin(), graphs.end(), serves); known != graphs.end()) {
      graphs.splice(graphs.begin(), graphs, known);
    } else {
      if (program.ranged && graphs.size() == MOST_GRAPHS) graphs.pop_back();
      graphs.push_front({&program, values, capture(own.get(), [&] { launch(program); })});
    }
    return graphs.front().graph.get();
  }

  void queue(const Program& program, CUgraphExec graph, const tvmtc_tensor* x, const tvmtc_tensor* y,
             CUstream stream) const {
    const size_t* size = bytes.data();
    for (const Place& place : program.inputs) {
      if (x->on_host) DRIVER(cuMemcpyHtoDAsync, address(place), x->data, *size, stream);
      else DRIVER(cuMemcpyDtoDAsync, address(place), CUdeviceptr(x->data), *size, stream);
      if (!program.ranged && *size < place.bytes)
        DRIVER(cuMemsetD8Async, address(place) + *size, 0, place.bytes - *size, stream);
      x++, size++;
    }
    DRIVER(cuGraphLaunch, graph, stream);
    for (const Place& place : program.outputs) {
      if (y->data && y->on_host) DRIVER(cuMemcpyDtoHAsync, y->data, address(place), *size, stream);
      else if (y->data) DRIVER(cuMemcpyDtoDAsync, CUdeviceptr(y->data), address(place), *size, stream);
      y++, size++;
    }
  }
};

const char* tvmtc_last_error() { return last_error.c_str(); }

tvmtc_status tvmtc_model_load(const char* path, int device, tvmtc_model** model) {
  if (model) *model = nullptr;
  return reporting([&] {
    require(path && model, "the path and the place for the model must not be null");
    *model = new tvmtc_model{load(path, device)};
  });
}

const tvmtc_model_info* tvmtc_model_describe(const tvmtc_model* model) {
  return model ? &model->shared->description.info : nullptr;
}

tvmtc_status tvmtc_model_output_shape(const tvmtc_model* model, const tvmtc_tensor* inputs, int input_count, int output,
                                      int64_t* shape) {
  return reporting([&] {
    require(model && (inputs || !input_count) && shape, "the model, the inputs and the shape must not be null");
    const Description& described = model->shared->description;
    const tvmtc_model_info& info = described.info;
    require_tensors(info, input_count == info.input_count && 0 <= output && output < info.output_count);
    Values values;
    described.solve(inputs, values);
    for (int at = 0; at < input_count; at++) described.checked(inputs[at], at, values);
    for (int axis = 0; axis < info.outputs[output].rank; axis++)
      shape[axis] = described.size(input_count + output, axis, values);
  });
}

void tvmtc_model_free(tvmtc_model* model) { delete model; }

tvmtc_status tvmtc_context_create(const tvmtc_model* model, tvmtc_context** context) {
  if (context) *context = nullptr;
  return reporting([&] {
    require(model && context, "the model and the place for the context must not be null");
    Guest guest(*model->shared->gpu);
    *context = new tvmtc_context(model->shared);
  });
}

tvmtc_status tvmtc_context_run(tvmtc_context* context, const tvmtc_tensor* inputs, int input_count,
                               const tvmtc_tensor* outputs, int output_count, void* stream) {
  return reporting([&] {
    require(context && (inputs || !input_count) && outputs, "the context and the tensors must not be null");
    const tvmtc_model_info& info = context->model->description.info;
    require_tensors(info, input_count == info.input_count && output_count == info.output_count);
    Guest guest(*context->model->gpu);
    context->run(inputs, outputs, static_cast<CUstream>(stream));
  });
}

void tvmtc_context_free(tvmtc_context* context) {
  if (!context) return;
  std::shared_ptr<Model> model = context->model;
  Guest guest(*model->gpu);
  cuEventSynchronize(context->last.get());
  delete context;
}
