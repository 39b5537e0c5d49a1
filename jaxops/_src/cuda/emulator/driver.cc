// The part of NVIDIA's driver that launcher.cc calls, for a CPU. It refuses the launches that the
// real one would. A module's image is its size, followed by a kernel compiled with emulated.h.
#undef _FORTIFY_SOURCE  // its longjmp refuses to change stacks
#ifdef __APPLE__
#define _XOPEN_SOURCE 700
#endif
#include <dlfcn.h>
#include <unistd.h>

#include <filesystem>
#include <mutex>
#include <string>

#include "threads.h"

namespace {

// The real driver's numbers.
enum { kSuccess = 0, kInvalidValue = 1, kInvalidImage = 200, kFailed = 719, kTooLarge = 720 };
constexpr int kSharedMemoryAttribute = 8;

struct Loaded {
  const emulator::Function* function;
  unsigned shared_bytes = 48 << 10;  // the most that a launch may ask for
};

int launch(Loaded* loaded, emulator::Index grid, emulator::Index block, unsigned shared_bytes,
           void** parameters, bool together) {
  const size_t blocks = size_t{grid.x} * grid.y * grid.z;
  if (blocks == 0 || grid.x >> 31 || grid.y >> 16 || grid.z >> 16) return kInvalidValue;
  if (block.x == 0 || block.x > 1024 || block.x % 32 || block.y * block.z != 1)
    return kInvalidValue;
  if (shared_bytes > loaded->shared_bytes) return kInvalidValue;
  // The kernel's use of registers is not known here, so we count on only one block per processor.
  if (together && blocks > loaded->function->processors) return kTooLarge;
  static std::mutex one_at_a_time;
  const std::lock_guard<std::mutex> lock(one_at_a_time);
  const bool ended =
      emulator::launch(loaded->function, parameters, grid, block.x, shared_bytes, together);
  return ended ? kSuccess : kFailed;
}

}  // namespace

extern "C" {

int cuGetErrorString(int code, const char** text) {
  *text = code == kInvalidImage ? "device kernel image is invalid"
          : code == kTooLarge   ? "too many blocks in cooperative launch"
          : code == kFailed     ? "the kernel trapped, or its threads wait for each other"
                                : "invalid argument";
  return kSuccess;
}

int cuCtxGetCurrent(void** context) {
  *context = &emulator::runtime;
  return kSuccess;
}

int cuModuleLoadData(void** module, const char* image) {
  uint64_t size;
  std::memcpy(&size, image, sizeof size);
  std::string path = std::filesystem::temp_directory_path() / "jaxops-XXXXXX";
  const int file = mkstemp(path.data());
  if (file < 0) return kInvalidImage;
  const bool written = write(file, image + sizeof size, size) == ssize_t(size);
  close(file);
  *module = written ? dlopen(path.c_str(), RTLD_NOW) : nullptr;
  unlink(path.c_str());
  return *module ? kSuccess : kInvalidImage;
}

int cuModuleGetFunction(Loaded** loaded, void* module, const char* name) {
  const void* function = dlsym(module, (std::string("emulated_") + name).c_str());
  if (!function) return kInvalidImage;
  *loaded = new Loaded{static_cast<const emulator::Function*>(function)};
  return kSuccess;
}

int cuFuncSetAttribute(Loaded* loaded, int attribute, unsigned value) {
  if (attribute != kSharedMemoryAttribute) return kInvalidValue;
  if (value > loaded->function->shared_memory) return kInvalidValue;
  loaded->shared_bytes = value;
  return kSuccess;
}

int cuMemsetD32Async(unsigned* buffer, unsigned word, size_t count, void* /*stream*/) {
  std::fill_n(buffer, count, word);
  return kSuccess;
}

int cuLaunchKernel(Loaded* loaded, unsigned x, unsigned y, unsigned z, unsigned threads_x,
                   unsigned threads_y, unsigned threads_z, unsigned shared_bytes, void* /*stream*/,
                   void** parameters, void** /*extra*/) {
  return launch(loaded, {x, y, z}, {threads_x, threads_y, threads_z}, shared_bytes, parameters,
                false);
}

int cuLaunchCooperativeKernel(Loaded* loaded, unsigned x, unsigned y, unsigned z,
                              unsigned threads_x, unsigned threads_y, unsigned threads_z,
                              unsigned shared_bytes, void* /*stream*/, void** parameters) {
  return launch(loaded, {x, y, z}, {threads_x, threads_y, threads_z}, shared_bytes, parameters,
                true);
}

}  // extern "C"
