// The shapes that a library takes, and those that it then gives. shapes.py agrees.
#pragma once
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/json.h>

#include <algorithm>
#include <string>
#include <vector>

namespace tvmtc {

namespace ffi = tvm::ffi;
using Object = ffi::json::Object;
using List = ffi::json::Array;
using Shape = std::vector<int64_t>;
using Values = std::vector<int64_t>;  // one for each of a library's symbols

inline ffi::Any field(const ffi::Any& object, const char* key) {
  return object.cast<Object>().Get(key).value_or(nullptr);
}
inline std::string text(const ffi::Any& object, const char* key) { return field(object, key).cast<ffi::String>(); }
inline List list(const ffi::Any& object, const char* key) { return field(object, key).cast<List>(); }

inline Shape shape_of(const ffi::Any& spec) {
  Shape shape;
  for (const ffi::Any& size : list(spec, "shape")) shape.push_back(size.cast<int64_t>());
  return shape;
}

struct Symbol {
  std::string name;
  int64_t least, most, step;
};

inline size_t position(const std::vector<Symbol>& symbols, const std::string& name) {
  return std::find_if(symbols.begin(), symbols.end(), [&](auto& x) { return x.name == name; }) - symbols.begin();
}

// A number, [name, least, most, step], or [function, a, b].
class Size {
 public:
  // Any symbol that is new joins `symbols`.
  Size(const ffi::Any& data, std::vector<Symbol>& symbols) {
    std::optional<List> parts = data.as<List>();
    if (!parts) {
      number_ = data.cast<int64_t>();
      return;
    }
    std::string word = (*parts)[0].cast<ffi::String>();
    auto number = [&](int at) { return (*parts)[at].cast<int64_t>(); };
    if (parts->size() == 4) {
      symbol = position(symbols, word);
      if (size_t(symbol) == symbols.size()) symbols.push_back({word, number(1), number(2), number(3)});
      return;
    }
    function_ = word.back();
    operands_ = {Size((*parts)[1], symbols), Size((*parts)[2], symbols)};
    symbol = std::max(operands_[0].symbol, operands_[1].symbol);
  }

  int64_t at(const Values& values) const {
    if (!function_) return symbol < 0 ? number_ : values[symbol];
    int64_t a = operands_[0].at(values), b = operands_[1].at(values);
    if (function_ == '/') return a / b - (a % b && (a < 0) != (b < 0));  // it rounds down
    return function_ == '+' ? a + b : function_ == '*' ? a * b : function_ == 'n' ? std::min(a, b) : std::max(a, b);
  }

  int symbol = -1;  // one that it depends on; an input's size has no other

 private:
  char function_ = 0;  // the last character of +, *, //, min or max
  int64_t number_ = 0;
  std::vector<Size> operands_;
};

// A range of batches is one symbol.
inline ffi::Any copies_of(const ffi::Any& manifest) {
  if (ffi::Any ranges = field(manifest, "ranges"); ranges != nullptr) return field(ranges, "copies");
  ffi::Any batches = field(manifest, "batches");
  if (batches == nullptr) return field(manifest, "copies");
  return List{"batch", field(batches, "least"), field(batches, "most"), 1};
}

// The sizes of an "input" or an "output".
inline List sizes_of(const ffi::Any& manifest, const std::string& role, size_t at) {
  std::string tensors = role + "s", rows = role + "_rows";
  if (ffi::Any ranges = field(manifest, "ranges"); ranges != nullptr)
    return list(ranges, tensors.c_str())[at].cast<List>();
  List sizes = list(list(manifest, tensors.c_str())[at], "shape");
  if (ffi::Any batches = field(manifest, "batches"); batches != nullptr)
    if (int64_t each = list(batches, rows.c_str())[at].cast<int64_t>())
      sizes.Set(0, List{"*", copies_of(manifest), each});
  return sizes;
}

// As in (1..8)x3x(256..1024 by 32). `step` may be null.
inline std::string spelt(const int64_t* least, const int64_t* most, const int64_t* step, int rank) {
  std::string all = rank > 0 ? "" : "a scalar";
  for (int axis = 0; axis < rank; axis++) {
    std::string low = std::to_string(least[axis]), high = std::to_string(most[axis]);
    std::string by = step && step[axis] > 1 ? " by " + std::to_string(step[axis]) : "";
    all += (axis ? "x" : "") + (low == high ? low : "(" + low + ".." + high + by + ")");
  }
  return all;
}

}  // namespace tvmtc
