// Each variant as a list of kernel calls on one block of memory. program.py records it in the same way.
#pragma once
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/module.h>

#include <map>
#include <set>

#include "description.h"

namespace tvmtc {

struct Place {
  bool weight;  // or else it is in a context's arena
  size_t offset, bytes;
  ffi::Shape shape;
  DLDataType dtype;
};

struct Call {
  ffi::Function kernel;
  std::vector<Place> places;
  std::vector<size_t> symbols;  // whose values follow its tensors
};

struct Program {
  bool ranged;   // its kernels take their sizes at run time
  int64_t most;  // that it serves: elements of all inputs if it is ranged, and else samples
  std::vector<Call> calls;
  std::vector<Place> inputs, outputs;
  size_t bytes = 0;  // of an arena

  // On TVM's current stream.
  void launch(char* weights, char* arena, const Values& values, const Gpu& gpu) const {
    for (const auto& [kernel, places, symbols] : calls) {
      std::vector<ffi::Shape> strides;
      std::vector<DLTensor> tensors;
      for (const Place& x : places) {
        strides.push_back(ffi::Shape::StridesFromShape(x.shape));
        tensors.push_back({(x.weight ? weights : arena) + x.offset,
                           {kDLCUDA, gpu.ordinal},
                           int(x.shape.size()),
                           x.dtype,
                           const_cast<int64_t*>(x.shape.data()),
                           const_cast<int64_t*>(strides.back().data()),
                           0});
      }
      std::vector<ffi::AnyView> arguments;
      for (DLTensor& tensor : tensors) arguments.push_back(&tensor);
      for (size_t symbol : symbols) arguments.push_back(values.at(symbol));
      ffi::Any nothing;
      kernel.CallPacked(arguments.data(), arguments.size(), &nothing);
    }
  }
};

// It runs a variant's function in a machine on the host, with the kernels skipped. Only the addresses are used.
class Recorder {
 public:
  explicit Recorder(const ffi::Module& library)
      : machine_(method(library, "vm_load_executable")().cast<ffi::Module>()) {
    constexpr int NAIVE_ALLOCATOR = 1;
    method(machine_, "vm_initialization")(int(kDLCPU), 0, NAIVE_ALLOCATOR);
  }

  Program record(const ffi::Any& variant, const std::vector<Symbol>& symbols) {
    std::vector<ffi::Tensor> inputs;
    for (const ffi::Any& spec : list(variant, "inputs")) {
      DLDataType dtype = ffi::StringToDLDataType(text(spec, "dtype"));
      inputs.push_back(ffi::Tensor::FromNDAlloc(OnHost(), ffi::Shape(shape_of(spec)), dtype, {kDLCPU, 0}));
    }
    Rehearsal seen = rehearse(variant, inputs);
    ffi::Any band = field(variant, "band");
    bool ranged = band != nullptr;
    Program program{ranged, (ranged ? field(band, "elements") : field(variant, "copies")).cast<int64_t>()};
    std::map<char*, Block> blocks;
    for (const ffi::Tensor& x : seen.memory)
      blocks[address(x)].bytes = std::max(blocks[address(x)].bytes, ffi::GetDataSize(x));
    for (auto& [start, block] : blocks) block.offset = take(program.bytes, block.bytes);
    auto places = [&](const std::vector<ffi::Tensor>& tensors) {
      std::vector<Place> found;
      for (const ffi::Tensor& x : tensors) found.push_back(place(x, blocks));
      return found;
    };
    for (const auto& [kernel, arguments] : seen.calls) {
      List names = ranged ? list(band, "symbols")[program.calls.size()].cast<List>() : List();
      Call& call = program.calls.emplace_back(Call{kernel, places(arguments)});
      for (const ffi::Any& name : names) call.symbols.push_back(position(symbols, name.cast<ffi::String>()));
    }
    program.inputs = places(inputs), program.outputs = places(seen.outputs);
    return program;
  }

  // Those that the recorded variants use.
  Memory upload_weights() const {
    Memory memory = allocate(weight_bytes_);
    for (const auto& [span, offset] : weights_)
      DRIVER(cuMemcpyHtoD, CUdeviceptr(memory.get() + offset), span.first, span.second);
    DRIVER(cuStreamSynchronize, nullptr);
    return memory;
  }

 private:
  struct Block {
    size_t bytes, offset;
  };

  struct Rehearsal {
    std::vector<ffi::Tensor> memory, outputs;  // held, so that no other tensor gets their addresses
    std::vector<std::pair<ffi::Function, std::vector<ffi::Tensor>>> calls;
  };

  struct OnHost {
    void AllocData(DLTensor* x) { x->data = operator new(ffi::GetDataSize(*x), std::align_val_t(64)); }
    void FreeData(DLTensor* x) { operator delete(x->data, std::align_val_t(64)); }
  };

  static ffi::Function method(const ffi::Module& module, const std::string& name) {
    return module->GetFunction(name).value();
  }
  static char* address(const ffi::Tensor& x) { return static_cast<char*>(x.data_ptr()) + x.byte_offset(); }
  static size_t take(size_t& used, size_t bytes) { return std::exchange(used, used + (bytes + 511) / 512 * 512); }

  Rehearsal rehearse(const ffi::Any& variant, const std::vector<ffi::Tensor>& inputs) {
    std::set<std::string> kernels;
    for (const ffi::Any& launch : list(variant, "launches")) kernels.insert(text(launch, "function"));
    Rehearsal seen{inputs};
    // It gets a function, its name, whether it has yet to run, its result and its arguments. It returns 1 to skip it.
    method(machine_, "set_instrument")(ffi::Function::FromPacked([&](ffi::PackedArgs call, ffi::Any* skip) {
      std::string name = call[1].cast<ffi::String>();
      if (kernels.count(name)) {
        seen.calls.push_back({call[0].cast<ffi::Function>(), {}});
        for (int at = 4; at < call.size(); at++)
          if (!call[at].as<int64_t>()) seen.calls.back().second.push_back(call[at].cast<ffi::Tensor>());
      } else if (name == "vm.builtin.alloc_tensor" && !call[2].cast<bool>()) {
        seen.memory.push_back(call[3].cast<ffi::Tensor>());
      }
      *skip = int(kernels.count(name) || !name.rfind("require_gpu", 0));
    }));
    std::vector<ffi::AnyView> arguments(inputs.begin(), inputs.end());
    ffi::Any result;
    method(machine_, field(variant, "function") == nullptr ? "launch" : text(variant, "function"))
        .CallPacked(arguments.data(), arguments.size(), &result);
    for (const ffi::Any& y : list(variant, "outputs").size() > 1 ? result.cast<List>() : List{result})
      seen.outputs.push_back(y.cast<ffi::Tensor>());
    return seen;
  }

  Place place(const ffi::Tensor& x, const std::map<char*, Block>& blocks) {
    Place found{false, 0, ffi::GetDataSize(x), ffi::Shape(x.shape()), x.dtype()};
    if (auto next = blocks.upper_bound(address(x)); next != blocks.begin())
      if (auto [start, block] = *std::prev(next); address(x) < start + block.bytes) {
        found.offset = block.offset + (address(x) - start);
        return found;
      }
    auto [known, fresh] = weights_.try_emplace({address(x), found.bytes});
    if (fresh) known->second = take(weight_bytes_, found.bytes);
    found.weight = true, found.offset = known->second;
    return found;
  }

  ffi::Module machine_;
  std::map<std::pair<char*, size_t>, size_t> weights_;  // the offset of each, by its address and size on the host
  size_t weight_bytes_ = 0;
};

}  // namespace tvmtc
