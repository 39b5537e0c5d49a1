// The forward pass of a recurrent layer.
#pragma once

#include "rnn/cells.h"

namespace jaxops::JAXOPS_ISA {

// The packed columns go by vector of units and then by gate, so that any slice of the units
// is contiguous.
class RnnForward {
 public:
  RnnForward(Call& call, const Layer& layer)
      : layer_(layer),
        schedule_(layer, call.pool, kPanel / std::gcd(layer.gates(), kTileVectors)),
        padded_(round_up(layer.hidden, kLanes)),
        width_(layer.gates() * padded_),
        chunk_(std::max<int64_t>(kChunkRows / schedule_.most_rows(), 1)),
        input_kernels_(layer.directions, layer.inputs, width_ / kLanes),
        recurrent_kernels_(layer.directions, layer.hidden, width_ / kLanes),
        biases_(width_, 2 * layer.directions),
        input_terms_(chunk_ * schedule_.most_rows() * (width_ + kLanes), schedule_.teams()),
        recurrent_terms_(schedule_.most_rows() * (width_ + kLanes), schedule_.teams()),
        cell_states_(schedule_.most_rows() * padded_, schedule_.teams()),
        dropped_(layer.dropout ? schedule_.most_rows() * padded_ : 0, schedule_.workers()),
        offsets_(even_offsets(schedule_.most_rows(), width_ + kLanes)),
        zeros_(layer.hidden) {
    const int64_t T = layer.steps, B = layer.rows, D = layer.directions, H = layer.hidden;
    x_ = call.argument({T, B, layer.inputs});
    first_h_ = call.argument({D, B, H});
    first_c_ =
        call.argument({D, B, layer.cell_state()}, layer.cell_state() ? kRequired : kOptional);
    y_ = call.result({T, B, D, H});
    last_h_ = call.result({D, B, H});
    last_c_ = call.result({D, B, layer.cell_state()}, first_c_ ? kRequired : kOptional);
    kept_ = call.result({T, D, B, layer.kept(), H}, kOptional);
    read_h_ = call.result({T, D, B, H}, kept_ ? kRequired : kOptional);
    pack(call);
  }

  template <class Equations>
  void run() const {
    schedule_.run(std::max<int64_t>(layer_.steps, 1), [&](const Task& task, int64_t step) {
      if (step == 0) start(task);
      if (step == layer_.steps) return;
      if (step % chunk_ == 0) multiply_inputs(task, step);
      advance<Equations>(task, step);
    });
  }

 private:
  using Task = Schedule::Task;
  // The input product takes several steps at once, to have this many rows even at batch 1.
  static constexpr int64_t kChunkRows = 48;
  static_assert(kChunkRows <= Schedule::kMostRows);

  void pack(Call& call) {
    const float *kernels[4], *biases[4];  // by direction, then input or recurrent
    for (int d = 0; d < layer_.directions; ++d) {
      kernels[2 * d] = call.argument({layer_.inputs, layer_.width()});
      kernels[2 * d + 1] = call.argument({layer_.hidden, layer_.width()});
      for (int side : {0, 1}) biases[2 * d + side] = call.argument({layer_.width()}, kOptional);
    }
    const int64_t gates = layer_.gates(), H = layer_.hidden, matrices = 2 * layer_.directions;
    const int workers =
        call.pool.workers_for(16.0 * layer_.directions * (layer_.inputs + H) * width_);
    parallel_for(call.pool, workers, workers * matrices, [&](int64_t task, int) {
      const int64_t matrix = task % matrices, part = task / matrices;
      const Packed to = (matrix % 2 ? recurrent_kernels_ : input_kernels_)[matrix / 2];
      const Range rows = Range::part(to.depth, workers, part);
      const auto each_vector = [&](auto move) {
        for (int64_t unit = 0, vector = 0; unit < H; unit += kLanes) {
          for (int64_t gate = 0; gate < gates; ++gate) move(vector++, gate * H + unit, H - unit);
        }
      };
      for (int64_t row = rows.begin; row < rows.end;
           row += 4) {  // few at a time: they share cache sets
        each_vector([&](int64_t vector, int64_t column, int64_t lanes) {
          to.set(row, std::min<int64_t>(4, rows.end - row), vector,
                 kernels[matrix] + row * gates * H + column, gates * H, lanes);
        });
      }
      if (part) return;
      each_vector([&](int64_t vector, int64_t column, int64_t lanes) {
        store(biases_[matrix] + vector * kLanes,
              biases[matrix] ? load(biases[matrix] + column, lanes) : Vec{});
      });
    });
  }

  Range columns(const Task& task) const {
    return {task.units.begin * layer_.gates(), round_up(task.units.end, kLanes) * layer_.gates()};
  }
  int64_t state_at(const Task& task, int64_t row) const {
    return (task.direction * layer_.rows + row) * layer_.hidden;
  }
  float* output(const Task& task, int64_t step, int64_t row) const {
    const int64_t position = layer_.position(layer_.time(task.direction, step), row);
    return y_ + (position * layer_.directions + task.direction) * layer_.hidden;
  }
  int64_t input_term_at(int64_t step, int64_t i) const {
    return (step % chunk_ * schedule_.most_rows() + i) * (width_ + kLanes);
  }

  // A row of length 0 keeps the final state written here.
  void start(const Task& task) const {
    const auto [begin, end] = task.units;
    for (int64_t i = 0; i < task.count; ++i) {
      const int64_t at = state_at(task, task.rows[i]) + begin;
      float* c = cell_states_[task.team] + i * padded_ + begin;
      copy(last_h_ + at, first_h_ + at, end - begin);
      clear(c, round_up(end - begin, kLanes));
      if (!first_c_) continue;
      copy(last_c_ + at, first_c_ + at, end - begin);
      copy(c, first_c_ + at, end - begin);
    }
  }

  void multiply_inputs(const Task& task, int64_t first) const {
    const float* pointers[Schedule::kMostRows];
    int64_t offsets[Schedule::kMostRows], count = 0;
    for (int64_t step = first; step < std::min(first + chunk_, layer_.steps); ++step) {
      const int64_t time = layer_.time(task.direction, step), base = input_term_at(step, 0);
      for (int64_t i = 0, live = schedule_.live_rows(task, step); i < live; ++i, ++count) {
        pointers[count] = x_ + layer_.position(time, task.rows[i]) * layer_.inputs;
        offsets[count] = base + offsets_[i];
      }
    }
    multiply({pointers, count, layer_.inputs}, input_kernels_[task.direction], columns(task),
             {input_terms_[task.team], biases_[2 * task.direction]}, offsets);
  }

  template <class Equations>
  void advance(const Task& task, int64_t step) const {
    constexpr int kGates = Equations::kGates, kKept = Equations::kKept;
    const int64_t H = layer_.hidden, d = task.direction, live = schedule_.live_rows(task, step);
    const auto [begin, end] = task.units;
    const float* old_h[Schedule::kMostRows];
    for (int64_t i = 0; i < live; ++i) {
      const int64_t row = task.rows[i];
      old_h[i] = layer_.live(d, step - 1, row) ? output(task, step - 1, row)
                                               : first_h_ + state_at(task, row);
      if (!layer_.fresh(d, step, row)) continue;
      old_h[i] = zeros_.data();
      clear(cell_states_[task.team] + i * padded_ + begin, end - begin);
    }
    const float* dropped_h[Schedule::kMostRows];
    for (int64_t i = 0; layer_.dropout && i < live; ++i) {
      float* to = dropped_[task.worker] + i * padded_;
      layer_.drop(d, task.rows[i], {0, H}, old_h[i], nullptr, to);
      dropped_h[i] = to;
    }
    multiply({layer_.dropout ? dropped_h : old_h, live, H}, recurrent_kernels_[d], columns(task),
             {recurrent_terms_[task.team], biases_[2 * d + 1]}, offsets_.data(), step % 2);

    const float* input_terms = input_terms_[task.team] + input_term_at(step, 0);
    for (int64_t i = 0; i < task.count; ++i) {
      const int64_t row = task.rows[i], slot = layer_.slot(d, step, row);
      float *y = output(task, step, row), *cell_state = cell_states_[task.team] + i * padded_;
      float* kept_here = kept_ ? kept_ + slot * kKept * H : nullptr;
      if (i >= live) {
        clear(y + begin, end - begin);
        if (kept_) clear(read_h_ + slot * H + begin, end - begin);
        for (int k = 0; kept_ && k < kKept; ++k) clear(kept_here + k * H + begin, end - begin);
        continue;
      }
      const float* a = input_terms + offsets_[i];
      float* b = recurrent_terms_[task.team] + offsets_[i];
      for (int64_t u = begin; u < end; u += kLanes) {
        Vec inputs[kGates], recurrents[kGates], kept[kKept];
        JAXOPS_UNROLL for (int g = 0; g < kGates; ++g) {
          inputs[g] = load(a + u * kGates + g * kLanes),
          recurrents[g] = load(b + u * kGates + g * kLanes);
        }
        Vec h = load(old_h[i] + u, end - u), c = load(cell_state + u);
        if (kept_here) store(read_h_ + slot * H + u, h, end - u);
        Equations::forward(inputs, recurrents, h, c, kept);
        store(b + u * kGates, h), store(cell_state + u, c);
        if (!kept_here) continue;
        JAXOPS_UNROLL for (int k = 0; k < kKept; ++k)
            store(kept_here + k * H + u, kept[k], end - u);
      }
      for (int64_t u = begin; u < end; u += kLanes) {
        store(y + u, Equations::output(load(b + u * kGates), load(cell_state + u)), end - u);
      }
      if (layer_.live(d, step + 1, row)) continue;
      copy(last_h_ + state_at(task, row) + begin, y + begin, end - begin);
      if (first_c_) copy(last_c_ + state_at(task, row) + begin, cell_state + begin, end - begin);
    }
  }

  const Layer& layer_;
  const Schedule schedule_;
  const int64_t padded_, width_, chunk_;
  const PackedMatrices input_kernels_, recurrent_kernels_;
  const Scratch<> biases_, input_terms_, recurrent_terms_, cell_states_, dropped_;
  const std::vector<int64_t> offsets_;
  const std::vector<float> zeros_;
  const float *x_, *first_h_, *first_c_;
  float *y_, *last_h_, *last_c_, *kept_, *read_h_;
};

inline void rnn_forward(Call& call) {
  const Layer layer(call);
  const RnnForward forward(call, layer);
  with_cell(layer.cell, [&](auto equations) { forward.run<decltype(equations)>(); });
}

}  // namespace jaxops::JAXOPS_ISA
