// The types of a buffer's elements, and a pointer to floating-point values of any of them.
#pragma once

#include <cstdint>

namespace jaxops {

enum class Type { kFloat32, kBfloat16, kFloat16, kInt32 };

inline int bytes_of(Type type) { return type == Type::kBfloat16 || type == Type::kFloat16 ? 2 : 4; }

// Half precision is only ever stored. math/half.h widens it to compute with.
struct Bfloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

// A pointer to floating-point values whose type is known only when the kernel runs. It has no const
// form, so take care to write only to a call's results and to scratch.
class Reals {
 public:
  Reals(const float* data = nullptr) : Reals(const_cast<float*>(data), Type::kFloat32) {}
  Reals(void* data, Type type) : data_(static_cast<char*>(data)), type_(type) {}

  explicit operator bool() const { return data_ != nullptr; }
  Reals operator+(int64_t count) const { return {data_ + count * (is_half() ? 2 : 4), type_}; }
  bool is_half() const { return type_ != Type::kFloat32; }
  Type type() const { return type_; }
  void* address() const { return data_; }
  // This is valid only for float32.
  float* floats() const { return reinterpret_cast<float*>(data_); }

  // Calls body(a pointer of the real type), so that a loop in `body` asks for the type only once.
  template <class Body>
  inline __attribute__((always_inline)) auto visit(const Body& body) const {
    if (!is_half()) return body(floats());
    if (type_ == Type::kBfloat16) return body(reinterpret_cast<Bfloat16*>(data_));
    return body(reinterpret_cast<Float16*>(data_));
  }

 private:
  char* data_;
  Type type_;
};

}  // namespace jaxops
