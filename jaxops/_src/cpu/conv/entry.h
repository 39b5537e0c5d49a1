// The kernels that conv/native.py calls, and the method that each shape gets.
#pragma once

#include "conv/depthwise.h"
#include "conv/direct.h"
#include "conv/merged_taps.h"
#include "conv/planes.h"
#include "conv/winograd.h"

namespace jaxops::JAXOPS_ISA {

inline Activation activation_of(Call& call) {
  return {Activation::Kind(call.integer("activation", 0, Activation::kHardswish)),
          call.real("activation_a"), call.real("activation_b")};
}

// A buffer of `size` values holds one kernel, or else one for each channel of a channels-first
// call.
inline void count_kernels(Convolution& conv, int64_t size) {
  if (conv.inputs > 1 || conv.outputs > 1 || size <= conv.taps()) return;
  conv.kernels = size / conv.taps();
  require(conv.batch % conv.kernels == 0, "the kernels do not divide the images");
}

// With a vector or less to a row, the kernels that put the channels along the lanes are as good.
inline bool takes_planes(const Convolution& conv) {
  require(conv.kernels == 1 || Planes::suits(conv), "this shape takes only one kernel");
  return conv.kernels > 1 || (Planes::suits(conv) && conv.dims[2].out * conv.inputs > kLanes);
}

inline void convolve(const Pool& pool, const Convolution& conv, const Operands& operands) {
  const bool transposed = operands.transposed;
  if (takes_planes(conv)) return planes_conv(pool, conv, operands);
  if (winograd::suits(conv) && winograd::convolve(pool, conv, operands)) return;
  if (!transposed && MergedTaps::suits(conv)) {
    const MergedTaps merged(pool, conv, operands.source);
    return direct_conv(pool, merged.conv,
                       {false, merged.image(), operands.kernel, operands.epilogue},
                       Sweep::forward(merged.conv));
  }
  Sweep::for_each(conv, transposed, [&](const Sweep& sweep) {
    const auto sliding = [&](auto width) { depthwise_conv<width>(pool, conv, operands, sweep); };
    const auto narrow = [&](auto width) { narrow_conv<width>(pool, conv, operands, sweep); };
    if (Runs::with_width(conv, sweep, sliding) || with_narrow_groups<kNarrow>(conv, narrow)) return;
    direct_conv(pool, conv, operands, sweep);
  });
}

inline void conv(Call& call) {
  Convolution conv(call);
  const bool transposed = call.flag("transposed");
  const float scale = call.real("scale"), side_scale = call.real("side_scale");
  const int64_t image = product({conv.image_pixels(), conv.inputs}),
                features = product({conv.feature_pixels(), conv.outputs});
  const int64_t written = transposed ? image : features;
  const float* source = call.argument({transposed ? features : image});
  count_kernels(conv, call.next_argument_size());
  const Operands operands{
      transposed,
      source,
      call.argument({conv.kernels, conv.taps(), conv.group_inputs(), conv.outputs}),
      {call.result({written}),
       call.argument({conv.kernels, transposed ? conv.inputs : conv.outputs}, kOptional),
       call.argument({written}, kOptional), scale, side_scale, activation_of(call)}};
  conv.read_sequences(call, 4, transposed);
  if (written == 0) return;
  convolve(call.pool, conv, operands);
  const int64_t steps = transposed ? conv.dims[2].size : conv.dims[2].out,
                channels = transposed ? conv.inputs : conv.outputs;
  for (int64_t row = 0; conv.result.lengths && row < conv.batch; ++row) {
    const int64_t length = conv.result.length(row, steps);
    clear(operands.epilogue.out + (row * steps + length) * channels, (steps - length) * channels);
  }
}

inline void conv_kernel_gradient(Call& call) {
  Convolution conv(call);
  const float* image = call.argument({conv.image_pixels(), conv.inputs});
  const float* features = call.argument({conv.feature_pixels(), conv.outputs});
  count_kernels(conv, call.results.empty() ? 0 : call.results[0].size);
  float* out = call.result({conv.kernels, conv.taps(), conv.group_inputs(), conv.outputs});
  conv.read_sequences(call, 2, false);
  if (conv.image_pixels() == 0 || conv.feature_pixels() == 0)
    return clear(out, call.results[0].size);
  if (takes_planes(conv)) return planes_kernel_gradient(call.pool, conv, image, features, out);
  if (winograd::suits(conv) && winograd::kernel_gradient(call.pool, conv, image, features, out))
    return;
  if (MergedTaps::suits(conv)) {
    const MergedTaps merged(call.pool, conv, image);
    return direct_kernel_gradient(call.pool, merged.conv, Sweep::forward(merged.conv),
                                  merged.image(), features, out);
  }
  const Sweep sweep = Sweep::forward(conv);
  const auto sliding = [&](auto width) {
    depthwise_kernel_gradient<width>(call.pool, conv, sweep, image, features, out);
  };
  const auto narrow = [&](auto width) {
    narrow_kernel_gradient<width>(call.pool, conv, sweep, image, features, out);
  };
  if (Runs::with_width(conv, sweep, sliding) || with_narrow_groups<kNarrowInGradient>(conv, narrow))
    return;
  direct_kernel_gradient(call.pool, conv, sweep, image, features, out);
}

// [batch, rows, columns] to [batch, columns, rows], for channels first. XLA's is several times
// slower.
inline void conv_swap_axes(Call& call) {
  constexpr int64_t kSide = 128;
  const int64_t batch = call.integer("batch"), rows = call.integer("rows"),
                columns = call.integer("columns");
  const float* from = call.argument({batch, rows, columns});
  float* to = call.result({batch, columns, rows});
  const int64_t down = ceil_div(rows, kSide), across = ceil_div(columns, kSide);
  parallel_for(call.pool, call.pool.workers_for(16.0 * batch * rows * columns),
               batch * down * across, [&](int64_t task, int) {
                 const int64_t image = task / (down * across) * rows * columns,
                               top = task % down * kSide, left = task / down % across * kSide;
                 for (int64_t r = top; r < std::min(top + kSide, rows); r += kLanes) {
                   transpose_rows(to + image + left * rows + r, rows,
                                  from + image + r * columns + left, columns, rows - r,
                                  std::min(kSide, columns - left), rows - r);
                 }
               });
}

// The gradient of the activation's input, if there is an activation, and its sum: the bias's.
inline void conv_epilogue_gradient(Call& call) {
  constexpr int64_t kRows = 8;  // summed in a register, while all lie in L1
  const int64_t pixels = call.integer("pixels"), channels = call.integer("channels", 1);
  const Activation activation = activation_of(call);
  const float* dy = call.argument({pixels, channels});
  const float* y = call.argument({pixels, channels}, kOptional);
  float* dz = call.result({pixels, channels}, y ? kRequired : kOptional);
  const int workers = call.pool.workers_for(16.0 * pixels * channels);
  const int64_t parts = std::clamp<int64_t>(pixels / 256, 1, 32 * workers);
  const PartialSums dbias(call.result({channels}), 1, channels, channels, parts);
  parallel_for(call.pool, workers, parts, [&](int64_t part, int) {
    const Range all = Range::part(pixels, parts, part);
    float* total = dbias[part];
    clear(total, channels);
    for (int64_t first = all.begin; first < all.end; first += kRows) {
      const int64_t end = std::min(first + kRows, all.end) * channels;
      for (int64_t c = 0; c < channels; c += kLanes) {
        Vec sum{};
        for (int64_t at = first * channels + c; at < end; at += channels) {
          prefetch(dy + at, 2 * kRows * channels);
          if (y) prefetch(y + at, 2 * kRows * channels), prefetch(dz + at, 2 * kRows * channels);
          Vec value = load(dy + at, channels - c);
          if (y)
            store(dz + at, value = activation.backward(load(y + at, channels - c), value),
                  channels - c);
          sum += value;
        }
        store(total + c, load(total + c, channels - c) + sum, channels - c);
      }
    }
  });
  dbias.add_up(call.pool);
}

}  // namespace jaxops::JAXOPS_ISA
