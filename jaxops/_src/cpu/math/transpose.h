// Transposing memory, a square of vectors at a time.
#pragma once

#include "math/simd.h"

namespace jaxops::JAXOPS_ISA {

// to[c * to_stride + r] = from[r * from_stride + c], for at most kLanes rows. It writes `lanes`
// values for each column, with zeros past the last row.
inline void transpose_rows(float* to, int64_t to_stride, const float* from, int64_t from_stride,
                           int64_t rows, int64_t columns, int64_t lanes) {
  for (int64_t c = 0; c < columns; c += kLanes) {
    Vec block[kLanes];
    JAXOPS_UNROLL for (int i = 0; i < kLanes; ++i) {
      block[i] = i < rows ? load(from + i * from_stride + c, columns - c) : Vec{};
    }
    transpose(block);
    JAXOPS_UNROLL for (int i = 0; i < kLanes; ++i) {
      if (c + i < columns) store(to + (c + i) * to_stride, block[i], lanes);
    }
  }
}

}  // namespace jaxops::JAXOPS_ISA
