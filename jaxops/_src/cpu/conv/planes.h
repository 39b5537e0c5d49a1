// Depthwise convolutions with the lanes along a row, for images whose channels cannot fill a
// vector.
//
// That covers channels first too: each channel is then an image of its own, and the images take
// the call's kernels in turn. A worker copies a patch of one image, with its padding, to scratch.
// There every tap is a fixed distance away and no edge needs care. The stride is 1.
#pragma once

#include "conv/convolution.h"
#include "math/outer_sum.h"

namespace jaxops::JAXOPS_ISA {

class Planes {
 public:
  static constexpr int kTile = 8;  // vectors of results that are summed together

  static bool suits(const Convolution& conv) {
    const Dim &d = conv.dims[0], &h = conv.dims[1], &w = conv.dims[2];
    const bool flat = d.size == 1 && d.out == 1 && d.window == 1 && d.low == 0;
    const bool plain = !conv.source.lengths && !conv.source.segments;
    const bool near = h.window * h.dilation <= kWidest && w.window * w.dilation <= kWidest;
    return flat && plain && near && h.stride == 1 && w.stride == 1 && 2 * conv.inputs <= kLanes &&
           conv.groups == conv.inputs && conv.outputs == conv.inputs;
  }

  Planes(const Convolution& conv, bool transposed)
      : h_(turned(conv.dims[1], transposed)),
        w_(turned(conv.dims[2], transposed)),
        channels_(conv.inputs),
        step_(kLanes / channels_ * channels_),
        columns_(std::min(w_.out, kPatch / std::min<int64_t>(h_.out, 32) / channels_)),
        rows_(std::min(h_.out, kPatch / (columns_ * channels_))),
        line_((columns_ + (w_.window - 1) * w_.dilation) * channels_ + kLanes) {
    for (int64_t tap = 0; tap < conv.taps(); ++tap)
      reach_.push_back(tap / w_.window * h_.dilation * line_ +
                       tap % w_.window * w_.dilation * channels_);
  }

  int64_t patches() const { return ceil_div(h_.out, rows_) * ceil_div(w_.out, columns_); }
  int64_t scratch_size() const { return (rows_ + (h_.window - 1) * h_.dilation) * line_; }
  const std::vector<int64_t>& reach() const { return reach_; }
  // Vectors start on a pixel, so lane i always has channel i % channels. They overlap past this.
  int64_t step() const { return step_; }

  // A tile's vectors: where each starts in scratch and in the result, and how much of its row is
  // left. Those beyond `count` repeat an earlier one.
  struct Tile {
    const float* source[kTile];
    int64_t offset[kTile], left[kTile];
    int count = 0;
  };

  // Calls body(tile) across one patch of one image.
  template <class Body>
  JAXOPS_INLINE void sweep(const float* source, int64_t image, int64_t patch, float* scratch,
                           const Body& body) const {
    const int64_t across = ceil_div(w_.out, columns_), C = channels_;
    const int64_t top = patch / across * rows_, left = patch % across * columns_;
    const int64_t rows = std::min(rows_, h_.out - top),
                  length = std::min(columns_, w_.out - left) * C;
    const int64_t first = (left - w_.low) * C, begin = std::clamp<int64_t>(-first, 0, line_),
                  end = std::clamp(w_.size * C - first, begin, line_);
    const int64_t lines = rows + (h_.window - 1) * h_.dilation;
    std::memset(scratch, 0, 4 * lines * line_);
    for (int64_t r = 0, y = top - h_.low; r < lines; ++r, ++y) {
      if (y < 0 || y >= h_.size || begin == end) continue;
      const float* from = source + (image * h_.size + y) * w_.size * C + first + begin;
      std::memcpy(scratch + r * line_ + begin, from, 4 * (end - begin));
    }
    Tile tile;
    std::fill_n(tile.source, kTile, scratch);
    for (int64_t r = 0; r < rows; ++r) {
      const int64_t start = ((image * h_.out + top + r) * w_.out + left) * C;
      for (int64_t x = 0; x < length; x += step_) {
        tile.source[tile.count] = scratch + r * line_ + x;
        tile.offset[tile.count] = start + x, tile.left[tile.count] = length - x;
        if (++tile.count == kTile) body(tile), tile.count = 0;
      }
    }
    if (tile.count) body(tile);
  }

 private:
  static constexpr int64_t kPatch = 4096;  // results in a patch, which then stays in L1
  static constexpr int64_t kWidest = 256;  // A wider window would copy far more than its patch.

  // At stride 1 the transpose is a convolution too, with the taps reversed.
  static Dim turned(Dim dim, bool transposed) {
    if (!transposed) return dim;
    return {dim.out, dim.size,     dim.window,
            1,       dim.dilation, (dim.window - 1) * dim.dilation - dim.low};
  }

  Dim h_, w_;
  int64_t channels_, step_, columns_, rows_, line_;
  std::vector<int64_t> reach_;
};

inline void planes_conv(const Pool& pool, const Convolution& conv, const Operands& operands) {
  const Planes planes(conv, operands.transposed);
  const int64_t taps = conv.taps(), C = conv.inputs, patches = planes.patches();
  const Scratch<> weights((taps + 1) * kLanes, conv.kernels);  // The bias comes last.
  for (int64_t k = 0; k < conv.kernels; ++k) {
    for (int64_t tap = 0; tap <= taps; ++tap) {
      const float* from = operands.kernel + k * taps * C;
      if (tap < taps) from += (operands.transposed ? taps - 1 - tap : tap) * C;
      else from = operands.epilogue.bias ? operands.epilogue.bias + k * C : nullptr;
      for (int64_t lane = 0, c = 0; from && lane < kLanes; ++lane, c = c + 1 < C ? c + 1 : 0)
        weights[k][tap * kLanes + lane] = from[c];
    }
  }
  const int workers = pool.workers_for(1.0 * conv.feature_pixels() * C * (taps + 16));
  const Scratch<> scratch(planes.scratch_size(), workers);
  const int64_t total = conv.batch * patches, parts = std::min<int64_t>(total, 16 * workers);
  parallel_for(pool, workers, parts, [&](int64_t part, int worker) __attribute__((flatten)) {
    const Range all = Range::part(total, parts, part);
    for (int64_t task = all.begin; task < all.end; ++task) {
      const int64_t image = task / patches;
      const float* own = weights[image % conv.kernels];
      Epilogue epilogue = operands.epilogue;
      if (epilogue.bias) epilogue.bias = own + taps * kLanes;
      planes.sweep(operands.source, image, task % patches, scratch[worker], [&](auto& tile) {
        Vec sums[Planes::kTile][1] = {};
        const float* w = own;
        for (const int64_t reach : planes.reach()) {
          const Vec weight = load(w);
          w += kLanes;
          JAXOPS_UNROLL for (int i = 0; i < Planes::kTile; ++i) sums[i][0] +=
              weight * load(tile.source[i] + reach);
        }
        // Curved activations run on what was stored, so there the vectors must not overlap.
        const bool apart = planes.step() == kLanes || epilogue.activation.kind < Activation::kElu;
        if (apart && tile.count == Planes::kTile &&
            *std::min_element(tile.left, tile.left + Planes::kTile) >= kLanes)
          return epilogue.finish(sums, tile.offset, 0, kLanes);
        JAXOPS_UNROLL for (int i = 0; i < Planes::kTile; ++i) {
          Vec one[1][1] = {{sums[i][0]}};
          if (i < tile.count) epilogue.finish(one, tile.offset + i, 0, tile.left[i]);
        }
      });
    }
  });
}

inline void planes_kernel_gradient(const Pool& pool, const Convolution& conv, const float* image,
                                   const float* features, float* out) {
  const Planes planes(conv, false);
  const int64_t taps = conv.taps(), C = conv.inputs, patches = planes.patches();
  const int workers = pool.workers_for(1.0 * conv.feature_pixels() * C * (taps + 16));
  const int64_t per_kernel = conv.batch / conv.kernels * patches;
  const int64_t parts = std::min(per_kernel, ceil_div(8 * workers, conv.kernels));
  const PartialSums partial(out, conv.kernels, taps * C, taps * C, parts);
  const Scratch<> scratch(planes.scratch_size(), workers), totals(taps * kLanes, workers);
  parallel_for(pool, workers, parts * conv.kernels,
               [&](int64_t task, int worker) __attribute__((flatten)) {
                 const int64_t k = task % conv.kernels, part = task / conv.kernels;
                 const Range all = Range::part(per_kernel, parts, part);
                 clear(totals[worker], taps * kLanes);
                 for (int64_t at = all.begin; at < all.end; ++at) {
                   const int64_t own = at / patches * conv.kernels + k;
                   planes.sweep(image, own, at % patches, scratch[worker], [&](auto& tile) {
                     Vec dy[Planes::kTile];
                     JAXOPS_UNROLL for (int i = 0; i < Planes::kTile; ++i) dy[i] =
                         i < tile.count ? load(features + tile.offset[i], tile.left[i]) : Vec{};
                     float* total = totals[worker];
                     for (const int64_t reach : planes.reach()) {
                       Vec sums[2] = {load(total), Vec{}};
                       JAXOPS_UNROLL for (int i = 0; i < Planes::kTile; ++i) sums[i % 2] +=
                           dy[i] * load(tile.source[i] + reach);
                       store(total, sums[0] + sums[1]);
                       total += kLanes;
                     }
                   });
                 }
                 float* to = partial[part] + k * taps * C;
                 std::fill_n(to, taps * C, 0.f);
                 for (int64_t tap = 0; tap < taps; ++tap) {
                   for (int64_t lane = 0; lane < planes.step(); ++lane)
                     to[tap * C + lane % C] += totals[worker][tap * kLanes + lane];
                 }
               });
  partial.add_up(pool);
}

}  // namespace jaxops::JAXOPS_ISA
