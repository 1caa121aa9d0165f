// A library's manifest: the variants that serve a GPU, and the tensors that they take. buckets.py agrees.
#pragma once
#include <algorithm>
#include <cstring>
#include <vector>

#include "driver.h"
#include "shapes.h"

namespace tvmtc {

inline int capability(const ffi::Any& variant) { return std::stoi(text(variant, "arch").substr(3)); }

inline std::string in_words(const std::string& name) {
  std::string words = " ";
  for (unsigned char each : name + " ")
    if (std::isalnum(each)) words += char(std::tolower(each));
    else if (words.back() != ' ') words += ' ';
  return words;
}

// Those of the newest architecture that the GPU can run, from the smallest up. Among its cards, that with the
// longest title within the GPU's name wins, or else the first.
inline std::vector<ffi::Any> variants_for(const ffi::Any& manifest, const Gpu& gpu, const std::string& path) {
  std::vector<ffi::Any> all = {manifest}, picked;
  if (field(manifest, "more_variants") != nullptr)
    for (const ffi::Any& variant : list(manifest, "more_variants")) all.push_back(variant);
  std::string cards, target;
  std::pair<int, size_t> best;
  for (const ffi::Any& variant : all) {
    std::string card = text(variant, "card"), title = in_words(card.substr(0, card.find('(')));
    std::string named = "the " + card + " (" + text(variant, "arch") + ")";
    if (cards.find(named) == cards.npos) cards += (cards.empty() ? "" : " and ") + named;
    std::pair<int, size_t> rank(capability(variant), in_words(gpu.name).find(title) == title.npos ? 0 : title.size());
    if (rank.first / 10 == gpu.major && rank.first % 10 <= gpu.minor && rank > best)
      best = rank, target = text(variant, "target");
  }
  for (auto variant = all.rbegin(); variant != all.rend(); ++variant)
    if (text(*variant, "target") == target) picked.push_back(*variant);
  if (picked.empty())
    throw Failure{TVMTC_WRONG_GPU, path + " was exported for " + cards + ", and this GPU is the " + gpu.name};
  return picked;
}

class Description {
 public:
  Description(const ffi::Any& manifest, const ffi::Any& variant)
      : copies(copies_of(manifest), symbols), name_(text(manifest, "model")), card_(text(variant, "card")) {
    for (const ffi::Any& spec : list(manifest, "inputs")) add(spec, sizes_of(manifest, "input", specs_.size()));
    int inputs = specs_.size();
    for (const ffi::Any& spec : list(manifest, "outputs"))
      add(spec, sizes_of(manifest, "output", specs_.size() - inputs));
    for (const Symbol& x : symbols) least.push_back(x.least);
    ffi::Any shapes = field(manifest, "shapes");
    for (Spec& x : specs_) {
      bool input = int(tensors.size()) < inputs;
      for (const Size& size : x.sizes) {
        x.least.push_back(size.at(least));
        int own = input ? size.symbol : -1;
        x.step.push_back(own < 0 ? 1 : x.least.back() * symbols[own].step / least[own]);
      }
      ffi::Any other = !input && shapes != nullptr ? field(shapes, x.name.c_str()) : ffi::Any();
      int shape_output = -1;
      for (size_t at = inputs; at < specs_.size() && other != nullptr; at++)
        if (other.cast<ffi::String>() == specs_[at].name) shape_output = at - inputs;
      tensors.push_back({x.name.c_str(), x.dtype.c_str(), ffi::GetDataSize(1, ffi::StringToDLDataType(x.dtype)),
                         int(x.most.size()), x.least.data(), x.most.data(), rows_of(x), shape_output, x.step.data()});
    }
    info = {name_.c_str(), card_.c_str(), int(copies.at(least)), field(manifest, "copies").cast<int>(),
            inputs, int(specs_.size()) - inputs, tensors.data(), tensors.data() + inputs};
  }
  Description(const Description&) = delete;

  // Each symbol as near as it can be to what the first of its axes says.
  void solve(const tvmtc_tensor* inputs, Values& values) const {
    values = least;
    for (int at = info.input_count; at--;)
      for (int axis = inputs[at].shape ? std::min(inputs[at].rank, tensors[at].rank) : 0; axis-- > 0;)
        if (int own = specs_[at].sizes[axis].symbol; own >= 0) {
          const Symbol& x = symbols[own];
          int64_t most = specs_[at].most[axis];
          int64_t value = std::clamp<int64_t>(inputs[at].shape[axis], 0, most) * x.most / most;
          values[own] = std::max(x.least, value - value % x.step);
        }
  }

  // Here and below, tensors are numbered with the inputs first.
  int64_t size(int tensor, int axis, const Values& values) const { return specs_[tensor].sizes[axis].at(values); }

  // Its elements. It must be as the model takes it at these values.
  size_t checked(const tvmtc_tensor& x, int tensor, const Values& values) const {
    const tvmtc_tensor_info& spec = tensors[tensor];
    if (!x.dtype || (x.rank > 0 && !x.shape)) throw refusal(tensor, "has a null pointer");
    bool fits = x.rank == spec.rank && !strcmp(x.dtype, spec.dtype);
    size_t elements = 1;
    for (int axis = 0; fits && axis < spec.rank; axis++)
      fits = x.shape[axis] == size(tensor, axis, values), elements *= x.shape[axis];
    if (fits) return elements;
    std::string found = spelt(x.shape, x.shape, nullptr, x.rank) + " " + x.dtype;
    throw refusal(tensor, "is " + found + ": give " + wanted(tensor, values));
  }

  void require_data(const tvmtc_tensor& x, int tensor, const Gpu& gpu) const {
    if (!x.data) throw refusal(tensor, "has a null pointer");
    int ordinal = -1;
    if (!x.on_host && (cuPointerGetAttribute(&ordinal, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, CUdeviceptr(x.data)) ||
                       ordinal != gpu.ordinal))
      throw refusal(tensor, "is not on GPU " + std::to_string(gpu.ordinal) +
                                ": put it there, or set on_host if it is on the host");
  }

  std::vector<Symbol> symbols;
  Values least;
  Size copies;  // the samples that run side by side
  std::vector<tvmtc_tensor_info> tensors;
  tvmtc_model_info info;

 private:
  struct Spec {
    std::string name, dtype;
    std::vector<Size> sizes;
    Shape least, most, step;
  };

  void add(const ffi::Any& spec, const List& sizes) {
    Spec& x = specs_.emplace_back(Spec{text(spec, "name"), text(spec, "dtype")});
    for (const ffi::Any& size : sizes) x.sizes.emplace_back(size, symbols);
    x.most = shape_of(spec);
  }

  int64_t rows_of(const Spec& x) const {
    if (copies.symbol < 0 || x.sizes.empty()) return 0;
    Values fullest = least;
    fullest[copies.symbol] = symbols[copies.symbol].most;
    int64_t rows = x.most[0] / copies.at(fullest);
    return x.sizes[0].at(fullest) == x.most[0] && x.least[0] == rows * copies.at(least) ? rows : 0;
  }

  Failure refusal(int tensor, const std::string& problem) const {
    std::string role = tensor < info.input_count ? "input" : "output";
    return {TVMTC_INVALID_ARGUMENT, "the " + role + " '" + specs_[tensor].name + "' " + problem};
  }

  std::string wanted(int tensor, const Values& values) const {
    const Spec& x = specs_[tensor];
    Shape now;
    for (const Size& size : x.sizes) now.push_back(size.at(values));
    if (tensor >= info.input_count) return spelt(now.data(), now.data(), nullptr, now.size()) + " " + x.dtype;
    std::string all = spelt(x.least.data(), x.most.data(), x.step.data(), now.size()) + " " + x.dtype;
    for (size_t own = 0; own < symbols.size(); own++) {
      std::string axes;
      int count = 0, here = 0;
      for (int at = 0; at < info.input_count; at++)
        for (size_t axis = 0; axis < specs_[at].sizes.size(); axis++)
          if (specs_[at].sizes[axis].symbol == int(own)) {
            axes += (count++ ? " equal to axis " : "axis ") + std::to_string(axis) + " of '" + specs_[at].name + "'";
            here |= at == tensor;
          }
      if (here && count > 1) all += ", with " + (int(own) == copies.symbol ? "as many samples in each input" : axes);
    }
    return all;
  }

  std::string name_, card_;
  std::vector<Spec> specs_;
};

}  // namespace tvmtc
