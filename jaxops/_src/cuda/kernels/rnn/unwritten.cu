// Fills a buffer with the word that means "not yet written" to rnn/sweep.cu.
//
// XLA could do it, but the word is a NaN, whose bits XLA does not promise to keep.
// Constants: kRuns, the buffer's size in runs of 16 bytes.

extern "C" __global__ void __launch_bounds__(kThreads) KERNEL(const void*, uint4* buffer) {
  const i64 stride = (i64)gridDim.x * kThreads;
  for (i64 at = (i64)blockIdx.x * kThreads + threadIdx.x; at < kRuns; at += stride) {
    buffer[at] = {~0u, ~0u, ~0u, ~0u};
  }
}
