// One call of a kernel, with nothing of XLA in it, and the checks on its buffers.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "core/parallel.h"

namespace jaxops {

struct Buffer {
  void* data;
  int64_t size;  // in elements; an absent buffer has none
  bool integer;  // int32, or else float32
};

// Kernels check and allocate, which may throw, before their parallel loops, which may not.
inline void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(what);
}

inline int64_t product(std::initializer_list<int64_t> sizes) {
  int64_t total = 1;
  for (int64_t size : sizes) {
    require(size >= 0 && !__builtin_mul_overflow(total, size, &total), "a size is out of range");
  }
  return total;
}

enum Presence { kRequired, kOptional };

// A kernel takes the attributes, arguments and results in the order that Python lists them.
class Call {
 public:
  std::vector<Buffer> arguments, results;
  std::vector<int64_t> ints;
  std::vector<float> floats;
  Pool pool;

  int64_t next_int(int64_t least = 0, int64_t most = int64_t{1} << 40) {
    const int64_t value = next(ints, used_ints_);
    require(least <= value && value <= most, "an attribute is out of range");
    return value;
  }
  float next_float() { return next(floats, used_floats_); }

  template <class T = float>
  const T* argument(std::initializer_list<int64_t> shape, Presence presence = kRequired) {
    return checked<T>(next(arguments, used_arguments_), shape, presence);
  }
  float* result(std::initializer_list<int64_t> shape, Presence presence = kRequired) {
    return checked<float>(next(results, used_results_), shape, presence);
  }
  int64_t next_argument_size() const {
    size_t index = used_arguments_;
    return next(arguments, index).size;
  }

 private:
  template <class T>
  static T next(const std::vector<T>& list, size_t& used) {
    require(used < list.size(), "too few buffers or attributes");
    return list[used++];
  }

  template <class T>
  static T* checked(Buffer buffer, std::initializer_list<int64_t> shape, Presence presence) {
    if (buffer.size == 0 && presence == kOptional) return nullptr;
    require(buffer.size == product(shape), "a buffer has the wrong size");
    require(buffer.integer == std::is_integral_v<T>, "a buffer has the wrong type");
    return static_cast<T*>(buffer.data);
  }

  size_t used_ints_ = 0, used_floats_ = 0, used_arguments_ = 0, used_results_ = 0;
};

// Picks the best instruction set up to `cap` (0 baseline, 1 AVX2, 2 AVX-512), and returns it.
int select_isa(int cap);

// Runs a kernel. Returns what went wrong, or an empty string.
std::string run(std::string_view kernel, Call& call);

}  // namespace jaxops
